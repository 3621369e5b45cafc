"""Model files: fetched from the Hugging Face hub and kept in the user's cache folder."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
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
