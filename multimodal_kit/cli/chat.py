"""`multimodal-kit chat`: one question, or a conversation read line by line.

Only the answer goes to standard output, so that it can be piped. Keys, degradations and errors go
to standard error.
"""

import argparse
import gc
import re
import sys
from collections.abc import Callable, Sequence

import multimodal_kit as kit
from multimodal_kit.cli import options
from multimodal_kit.errors import ConfigurationError, MultimodalKitError, ProviderError

_HELP = "Type a message. /attach FILE adds a file to the next one, /assets lists keys, /quit ends."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal


def add_parsers(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("chat", help="ask a model about your files")
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="without one, the chat is interactive"
    )
    parser.add_argument(
        "-a",
        "--attach",
        action="append",
        default=[],
        metavar="FILE",
        help="a file or URL; may be repeated",
    )
    options.add_conversation_arguments(parser)
    parser.add_argument("--session", metavar="ID", help="the conversation in the store to carry on")
    parser.set_defaults(run=chat)


async def chat(arguments: argparse.Namespace) -> None:
    if arguments.session and not arguments.store:
        raise ConfigurationError(
            "A session outlives this command only in a store. Add --store DIR."
        )
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    files = [_media(name) for name in arguments.attach]
    async with options.store(arguments) as store, options.agent(arguments) as agent:
        session = store.session(arguments.session or "default", user=arguments.user)
        if arguments.prompt is not None:
            await _ask(agent, session, arguments.prompt, files)
        else:
            await _converse(agent, session, files)


async def _converse(agent: "kit.Agent", session: "kit.Session", files: "list[kit.Media]") -> None:
    interactive, asked = sys.stdin.isatty(), False
    if interactive:
        _note(_HELP)
    while (line := await _read_line("> " if interactive else "")) not in (None, "/quit", "/exit"):
        command, _, rest = (line or "").partition(" ")
        try:
            if command == "/attach":
                files.append(_media(rest.strip().strip("'\"")))
            elif command == "/assets":
                for asset in await session.assets.list():
                    _note(f"{asset.key}  {asset.mime_type}  {asset.filename or ''}")
            elif line or files:
                sent, files, asked = files, [], True
                await _ask(agent, session, line or "", sent)
        except MultimodalKitError as error:
            if not interactive:
                raise
            _note(f"error: {error}")
    if files and not (interactive or asked):
        await _ask(agent, session, "", files)  # such as a voice note, which is its own prompt


async def _ask(
    agent: "kit.Agent", session: "kit.Session", prompt: str, files: "Sequence[kit.Media]"
) -> None:
    async with agent.stream(prompt, *files, session=session) as events:
        begun = False
        async for event in events:
            if event.type == "text_delta":
                text = _CONTROL.sub("", event.text if begun else event.text.lstrip())
                begun = begun or bool(text)
                print(text, end="", flush=True)
            elif event.type == "asset_added":
                _note(f"[{event.asset.key}] {event.asset.filename or event.asset.mime_type}")
            elif event.type == "degraded":
                _note(f"[{event.degradation.key or 'note'}] {event.degradation.reason}")
            elif event.type == "turn_end":
                print()
                if event.finish_reason == "unknown":
                    raise ProviderError(
                        "The model stopped for an unknown reason, so its answer may be incomplete."
                    )
                if event.finish_reason != "stop":
                    _note(f"[the answer ended with: {event.finish_reason}]")


def _media(name: str) -> "kit.Media":
    from multimodal_kit.assets import is_url

    return kit.Media.from_url(name) if is_url(name) else kit.Media(name)


def _note(text: str) -> None:
    print(_CONTROL.sub("", text), file=sys.stderr, flush=True)


async def _read_line(prompt: str) -> str | None:
    """`None` at the end of input. The thread is a daemon, so that Ctrl-C does not wait for it."""
    from multimodal_kit._tasks import in_daemon_thread

    try:
        line: str = await in_daemon_thread(lambda: input(prompt))
    except EOFError:
        return None
    except Exception as error:
        remedy = "Set PYTHONIOENCODING to its encoding, or attach a file with -a."
        raise ConfigurationError(f"The input cannot be read ({error}). {remedy}") from error
    return line.strip()
