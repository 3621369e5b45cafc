"""A llama.cpp server on loopback.

It runs in a child process, so that a bad model file cannot crash the application or print into
its output.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError


class LlamaServer:
    """A running server. Constructing one blocks until the model is downloaded and loaded."""

    def __init__(
        self, name: str, *, mmproj: str | None, threads: int | None, context_tokens: int
    ) -> None:
        with needs_extra("local", "A local model"):
            if find_spec("xllamacpp") is None:
                raise ModuleNotFoundError(name="xllamacpp")
        from multimodal_kit.adapters.local.weights import find_weights

        weights = find_weights(name, mmproj)
        self.one_tile = weights.one_tile
        self.api_key = secrets.token_hex(24)
        settings = {
            "model": str(weights.model),
            "projector": str(weights.projector or ""),
            "api_key": self.api_key,
            "threads": threads or _default_threads(),
            "context_tokens": context_tokens,
        }
        log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("server_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            # Ctrl-C is for the application, which may only want to stop one answer.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.stop = weakref.finalize(self, _stop, self._process, log)
        answer = self._ask(json.dumps(settings))
        if not answer:
            self._process.wait()
            log.seek(0)
            complaint = log.read(1500).decode(errors="replace").strip()
            self.stop()
            raise ConfigurationError(
                f"llama.cpp could not load {weights.model}. Check that the file is whole, is a "
                f"chat model, fits in memory and matches its mmproj. It said:\n{complaint}"
            )
        facts = json.loads(answer)
        self.base_url: str = f"{facts['address']}/v1"
        self.vision: bool = facts["vision"]
        self.native_tools: bool = facts["native_tools"]
        self.context_tokens: int = facts["context_tokens"]
        self.parameters: int = facts["parameters"]

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def _ask(self, line: str) -> bytes:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()
        answer: bytes = self._process.stdout.readline()
        return answer


def _default_threads() -> int:
    """About one for each real core that this process may use. Too many is far worse than few."""
    affinity = getattr(os, "sched_getaffinity", None)
    usable = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min(usable // 2, 8))


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    with process, log:
        process.kill()  # it holds nothing that needs saving
