"""The `multimodal-kit` command."""

import argparse
import asyncio
import atexit
import gc
import sys
from collections.abc import Sequence
from io import TextIOWrapper

from multimodal_kit.cli import chat, serve, upkeep, view
from multimodal_kit.errors import MultimodalKitError

# Each adds its parsers, and sets `run` to an async function of the arguments.
_COMMANDS = (chat, view, serve, upkeep)


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or Python spends a sixth of a short run on a last collection
    parser = argparse.ArgumentParser(
        prog="multimodal-kit",
        description="Talk with models about images, audio, video and documents.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parsers(commands.add_parser)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return asyncio.run(arguments.run(arguments)) or 0
    except MultimodalKitError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
