"""Real local models for any test. Import a fixture by name; each model loads once for the run."""

import json
from functools import cache
from pathlib import Path

import pytest

from multimodal_kit import adapters
from multimodal_kit.adapters.local.weights import built_once, download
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
    return getattr(adapters, kind)(*name, threads=1)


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

_TOOLS_TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nCall a tool like this: <tool_call>\n' }}
{{- '{"name": NAME, "arguments": OBJECT}\n</tool_call>\nTools:\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


@pytest.fixture(scope="session")
def tool_template_model():
    """SmolLM2 in a GGUF file whose template takes tools, so the server itself makes the calls.

    The model was not trained for it: show it an earlier call, and require one.
    """
    from multimodal_kit.adapters.local.convert_smol import convert

    def build(folder):
        name = "tokenizer_config.json"
        settings = json.loads(download(TEXT, name).read_bytes())
        (folder / name).write_text(json.dumps(settings | {"chat_template": _TOOLS_TEMPLATE}))
        convert(TEXT, lambda file: folder / file if file == name else download(TEXT, file), folder)

    return _shared("LocalModel", built_once("tests-tools-template", build) / "model.gguf")
