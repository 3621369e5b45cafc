"""From a model's name to GGUF files on this machine."""

import asyncio
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError, ProviderConnectionError, StorageError

with needs_extra("local", "Downloading a model"):
    import huggingface_hub
    from filelock import FileLock
    from huggingface_hub import errors as hub_errors
    from platformdirs import user_cache_path

_LAYOUT = "models-1"  # a new number when a converter's output changes


def cache_folder() -> Path:
    return Path(os.environ.get("MULTIMODAL_KIT_CACHE") or user_cache_path("multimodal-kit", False))


def built_once(name: str, build: Callable[[Path], None]) -> Path:
    """The cache folder for `name`, which `build` fills the first time. It is whole or absent."""
    root = cache_folder()
    folder = root / _LAYOUT / quote(name, safe="")
    if folder.is_dir():
        return folder
    draft = Path(f"{folder}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
                draft.mkdir()
                try:
                    build(draft)
                    draft.rename(folder)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise StorageError(
            f"Could not keep {name} in {root}: {error}. Set MULTIMODAL_KIT_CACHE to a writable "
            "folder with room for the model."
        ) from error
    return folder


def list_files(repository: str) -> list[str]:
    with _hub(repository):
        return huggingface_hub.list_repo_files(repository)


def download(repository: str, filename: str) -> Path:
    """One file of a repository. One that the hub's own cache holds needs no network."""
    with _hub(repository):
        cached = huggingface_hub.try_to_load_from_cache(repository, filename)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, filename))


def download_folder(repository: str, filenames: Sequence[str]) -> Path:
    """A folder of the cache with these files of a repository, which need no conversion."""

    def copy(folder: Path) -> None:
        for filename in filenames:
            (folder / filename).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(download(repository, filename), folder / filename)

    return built_once(repository, copy)


@contextmanager
def _hub(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        refused = getattr(answer, "status_code", None) in (401, 403, 404)
        if refused or isinstance(error, hub_errors.HFValidationError):
            raise ConfigurationError(
                f"The Hugging Face hub does not offer the model {repository!r}, or a file that it "
                "needs. Check the name; a gated or private repository needs HF_TOKEN."
            ) from error
        raise ProviderConnectionError(
            f"Could not download {repository} from the Hugging Face hub: {error} "
            "The first use of a model needs the network and free disk space.",
            retryable=True,
        ) from error


_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w./-]+))?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_PRECISIONS = ("q4_k_m", "q8_0", "q4_0", "f16")  # in order of preference
_PROJECTOR_PRECISIONS = ("q8_0", "f16")
_CHOSEN = "files.json"


@dataclass(frozen=True)
class Weights:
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


T = TypeVar("T")


class Lazy(Generic[T]):
    """A value that is loaded once for all event loops. A load that failed is tried again."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._future: Future[T] | None = None

    @property
    def loaded(self) -> T | None:
        future = self._future
        return future.result() if future and future.done() and not future.exception() else None

    def forget(self, value: T) -> None:
        """Load afresh next time, unless `value` has been replaced already."""
        with self._lock:
            if self.loaded is value:
                self._future = None

    async def get(self) -> T:
        with self._lock:
            future = self._future
            if future is None or (future.done() and future.exception()):
                future = self._future = Future()
                future.set_running_or_notify_cancel()  # one waiter's cancel spares the others
                # A daemon, so that Ctrl-C does not wait for a download.
                threading.Thread(target=self._fill, args=(future,), daemon=True).start()
        return future.result() if future.done() else await asyncio.wrap_future(future)

    def _fill(self, future: Future[T]) -> None:
        try:
            future.set_result(self._load())
        except BaseException as error:
            future.set_exception(error)
