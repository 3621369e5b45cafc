"""Real local models for any test. Import a fixture by name; each model loads once for the run."""

from functools import cache
from pathlib import Path

import pytest

from multimodal_kit.adapters import local
from multimodal_kit.messages import Attachment

MEDIA = Path(__file__).parents[2] / "examples" / "media"
TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TYPES = {".jpg": "image/jpeg", ".png": "image/png", ".ogg": "audio/ogg", ".mp4": "video/mp4"}


def sample(name):
    """A file of examples/media as an attachment."""
    return Attachment((MEDIA / name).read_bytes(), _TYPES[Path(name).suffix], name)


@cache  # pytest makes an imported fixture again for each module that imports it
def _shared(kind, *name):
    return getattr(local, kind)(*name, threads=1)


def _fixture(name, kind, *model):
    return pytest.fixture(scope="session", name=name)(lambda: _shared(kind, *model))


# Await a model's `start()` before you read its `capabilities`, `base_url` or `api_key`.
default_model = _fixture("default_model", "LocalModel")
vision_model = _fixture("vision_model", "LocalModel", SMALL_VISION)
text_model = _fixture("text_model", "LocalModel", TEXT)
ocr = _fixture("ocr", "LocalOcr")
transcriber = _fixture("transcriber", "LocalTranscriber", "openai/whisper-tiny")
speaker = _fixture("speaker", "LocalSpeaker")
embedder = _fixture("embedder", "LocalEmbedder")
