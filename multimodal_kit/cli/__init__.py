"""The `multimodal-kit` command.

The commands' modules import almost nothing until one runs, which keeps `--help` quick. That is why
they reach the library through the lazy `multimodal_kit` package or import inside functions.
"""

import argparse
import asyncio
import atexit
import gc
import sys
from collections.abc import Sequence
from io import TextIOWrapper

from multimodal_kit.cli import chat, hosting, upkeep
from multimodal_kit.errors import MultimodalKitError

# Each adds its parsers, and sets `run` to an async function of the arguments.
_COMMANDS = (chat, hosting, upkeep)


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # the collection at exit would take a sixth of a short run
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
