"""A llama.cpp server on loopback, and the GGUF files that it serves.

`find_weights` turns a model's name into files on this machine. `LlamaServer` serves them from a
child process (`server_process.py`), so that a bad model file cannot crash the application or print
into its output.
"""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from multimodal_kit._imports import needs_extra
from multimodal_kit.adapters.local.weights import built_once, default_threads, download, list_files
from multimodal_kit.errors import ConfigurationError

_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w./-]+))?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_PRECISIONS = ("q4_k_m", "q8_0", "q4_0", "f16")  # in order of preference
_PROJECTOR_PRECISIONS = ("q8_0", "f16")
_CHOSEN = "files.json"  # in the cache: which files of a GGUF repository were chosen
# llama.cpp's threads wait for each other hundreds of times a token. By default they spin for
# milliseconds, which on busy cores keeps out the very thread that they wait for. Sleeping at once
# halves the speed of writing, so they spin for a few microseconds first.
_WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "300"}


class LlamaServer:
    """A server. Constructing one downloads the model and begins to load it; `wait` ends that."""

    def __init__(
        self, name: str, *, mmproj: str | None, threads: int | None, context_tokens: int
    ) -> None:
        with needs_extra("local", "A local model"):
            if find_spec("xllamacpp") is None:
                raise ModuleNotFoundError(name="xllamacpp")
        self.weights = weights = find_weights(name, mmproj)
        self.api_key = secrets.token_hex(24)
        settings = {
            "model": str(weights.model),
            "projector": str(weights.projector or ""),
            "api_key": self.api_key,
            "threads": threads or default_threads(),
            "context_tokens": context_tokens,
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("server_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_WAITING | os.environ,
            # Ctrl-C is for the application, which may only want to stop one answer.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.stop = weakref.finalize(self, _stop, self._process, self._log)
        assert self._process.stdin
        self._process.stdin.write(f"{json.dumps(settings)}\n".encode())
        self._process.stdin.flush()

    def wait(self) -> None:
        """Block until the model has loaded, and learn what it can do."""
        assert self._process.stdout
        answer = self._process.stdout.readline()
        if not answer:
            self._process.wait()
            self._log.seek(0)
            complaint = self._log.read(1500).decode(errors="replace").strip()
            self.stop()
            raise ConfigurationError(
                f"llama.cpp could not load {self.weights.model}. Check that the file is whole, is "
                f"a chat model, fits in memory and matches its mmproj. It said:\n{complaint}"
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


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    with process, log:
        process.kill()  # it holds nothing that needs saving


@dataclass(frozen=True)
class Weights:
    """A model's GGUF file (the first, if it is in shards) and its vision projector."""

    model: Path
    projector: Path | None
    one_tile: bool = False
    """Whether the projector is one made here, which sees each picture as a single tile."""


def find_weights(name: str, mmproj: str | None) -> Weights:
    """Resolve a file, a folder or `OWNER/REPOSITORY[:VARIANT]`, downloading what is missing."""
    path = Path(name).expanduser()
    repository = _REPOSITORY.fullmatch(name)
    if path.is_file():
        found = Weights(path, None if mmproj else _projector_beside(path))
    elif path.is_dir():
        found = _in_folder(path)
    elif repository and not repository[1].lower().endswith(".gguf"):
        found = _from_hub(name, repository[1], repository[2] or "")
    else:
        raise ConfigurationError(
            f"There is no model at {name!r}. Give the path of a GGUF file, or a Hugging Face "
            "repository as OWNER/NAME."
        )
    weights = Weights(found.model, Path(mmproj).expanduser()) if mmproj else found
    for file in filter(None, (weights.model, weights.projector)):
        _check_gguf(file)
    return weights


def _check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigurationError(f"Cannot open {path}: {error.strerror}.") from error
    if magic != b"GGUF":
        raise ConfigurationError(f"{path} is not a GGUF file. Give a GGUF build of the model.")


def _in_folder(folder: Path) -> Weights:
    model, projector = _choose(str(folder), [file.name for file in folder.iterdir()], "")
    return Weights(folder / model[0], folder / projector if projector else None)


def _projector_beside(model: Path) -> Path | None:
    """The mmproj file that is named after this model, or that has no other model to belong to."""
    models, projectors = _gguf_files([file.name for file in model.parent.iterdir()])
    alone = {_family(name) for name in models} <= {_family(model.name)}
    own = [name for name in projectors if _family(name) == _family(model.name)]
    unnamed = [name for name in projectors if alone and _family(name) in ("", "model")]
    candidates = own or unnamed
    return model.parent / _preferred(candidates, _PROJECTOR_PRECISIONS) if candidates else None


def _family(filename: str) -> str:
    """What is left of a file's name without its role and precision."""
    stem = _SHARD.sub("", filename).lower().removesuffix(".gguf")
    return re.sub(r"mmproj|(?<![a-z0-9])(i?q\d\w*|b?fp?(16|32))|[\W_]", "", stem)


def _from_hub(name: str, repository: str, variant: str) -> Weights:
    folder = built_once(name, partial(_fetch, repository, variant))
    if not (folder / _CHOSEN).exists():
        return replace(_in_folder(folder), one_tile=True)
    shards, projector = json.loads((folder / _CHOSEN).read_bytes())
    paths = [download(repository, shard) for shard in shards]
    return Weights(paths[0], download(repository, projector) if projector else None)


def _fetch(repository: str, variant: str, folder: Path) -> None:
    """Convert a repository's weights, or note which of its GGUF files to use."""
    files = list_files(repository)
    if variant or _gguf_files(files)[0]:
        (folder / _CHOSEN).write_text(json.dumps(_choose(repository, files, variant)))
        return
    from multimodal_kit.adapters.local.convert_smol import convert, unsupported

    if not {"config.json", "tokenizer.json", "model.safetensors"} <= set(files):
        raise unsupported(repository)
    convert(repository, partial(download, repository), folder)


def _choose(place: str, files: Sequence[str], variant: str) -> tuple[list[str], str | None]:
    """The shards of one model, and its projector."""
    models, projectors = _gguf_files(files)
    matching = [name for name in models if variant.lower() in name.lower()]
    if not matching:
        raise ConfigurationError(
            f"{place} has no GGUF model that matches {variant!r}. It has: {', '.join(models)}."
            if models
            else f"{place} holds no GGUF model. Give a GGUF build of the model."
        )
    whole = _SHARD.sub("", _preferred(matching, () if variant else _PRECISIONS))
    shards = [name for name in models if _SHARD.sub("", name) == whole]
    return shards, _preferred(projectors, _PROJECTOR_PRECISIONS) if projectors else None


def _gguf_files(files: Sequence[str]) -> tuple[list[str], list[str]]:
    names = sorted(name for name in files if name.lower().endswith(".gguf"))
    projectors = [name for name in names if "mmproj" in name.lower()]
    return [name for name in names if name not in projectors], projectors


def _preferred(names: Sequence[str], precisions: Sequence[str]) -> str:
    ranked = [name for precision in precisions for name in names if precision in name.lower()]
    return ranked[0] if ranked else min(names, key=len)
