"""Run a converter in a process of its own, which ends with the file.

In a thread, these parsers hold up the event loop for a tenth of a second at a time: they keep the
GIL, and set off full garbage collections. `multiprocessing` would run the application's main
script again, or fork its threads.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from multimodal_kit.errors import MediaError, MediaLimitError


def can_start() -> bool:
    """Not in a frozen application or inside uWSGI, whose executable is not Python."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False)


def convert(
    converter: str, data: bytes, timeout: float
) -> Generator[tuple[str, str | None], None, None]:
    """`_converters.convert`. Closing the generator ends the process."""
    deadline = time.monotonic() + timeout
    with _start(converter, timeout) as worker:
        assert worker.stdin
        assert worker.stdout
        try:
            with suppress(OSError), worker.stdin:  # if it has ended, reading says so
                worker.stdin.write(data)
            while isinstance(message := pickle.load(worker.stdout), tuple):
                yield message
        except (EOFError, pickle.UnpicklingError):
            raise _stopped(worker.wait(), timeout, late=time.monotonic() >= deadline) from None
        finally:
            worker.kill()
    if message:
        raise message


def _start(converter: str, timeout: float) -> subprocess.Popen[bytes]:
    # It gets this process's import path, so it needs neither `site` (-S) nor the current folder (-P).
    path = os.pathsep.join([*map(str, sys.path), str(Path(__file__).parent)])
    try:
        return subprocess.Popen(
            [sys.executable, "-S", "-P", "-m", "_converters", converter, str(timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": path},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        raise MediaError(
            f"Cannot start {sys.executable} to read the document: {error.strerror}. "
            "Allow this application to start a process."
        ) from error


def _stopped(code: int, timeout: float, *, late: bool) -> MediaError:
    if late:
        return MediaLimitError(
            f"Reading the document took over {timeout:g} seconds. Use a smaller file, or raise "
            "Limits(conversion_timeout=...)."
        )
    return MediaError(
        f"The process that was reading the document stopped (exit code {code}), perhaps for lack "
        "of memory. Try again, or use a smaller file."
    )
