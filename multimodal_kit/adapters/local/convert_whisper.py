"""Converts Whisper from its publisher's weights to an 8-bit CTranslate2 model.

CTranslate2's own converter needs PyTorch and Transformers. This one copies the tensors with NumPy.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError

with needs_extra("speech", "Converting a speech model"):
    import numpy as np
    from ctranslate2.specs import WhisperSpec
    from safetensors.numpy import load_file

_TIMESTAMP_STEP = 0.02  # seconds


def convert(name: str, fetch: Callable[[str], Path], folder: Path) -> None:
    """Fill `folder` as faster-whisper expects it. `fetch` gives a file by name."""

    def read(filename: str) -> Any:
        return json.loads(fetch(filename).read_bytes())

    config = read("config.json")
    if config.get("model_type") != "whisper":
        raise ConfigurationError(f"{name} is not a Whisper model. Try 'openai/whisper-base'.")
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    _Checkpoint(fetch("model.safetensors")).fill(spec)
    spec.register_vocabulary(_vocabulary(read("tokenizer.json"), config["vocab_size"]))
    generation = read("generation_config.json")
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.alignment_heads = generation["alignment_heads"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(folder))
    for filename in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copyfile(fetch(filename), folder / filename)


def _vocabulary(tokenizer: dict[str, Any], size: int) -> list[str]:
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    timestamps = [f"<|{step * _TIMESTAMP_STEP:.2f}|>" for step in range(size - len(ids))]
    return [*sorted(ids, key=ids.__getitem__), *timestamps]


class _Checkpoint:
    """Copies tensors, named as Transformers names them, into a CTranslate2 specification."""

    def __init__(self, path: Path) -> None:
        self._tensors = {name.removeprefix("model."): t for name, t in load_file(path).items()}

    def fill(self, spec: Any) -> None:
        self._linear(spec.encoder.conv1, "encoder.conv1")
        self._linear(spec.encoder.conv2, "encoder.conv2")
        self._stack(spec.encoder, "encoder")
        self._stack(spec.decoder, "decoder")
        for index, layer in enumerate(spec.decoder.layer):
            self._attention(layer.attention, f"decoder.layers.{index}.encoder_attn", "q", "kv")
        embeddings = self._tensors["decoder.embed_tokens.weight"]
        spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings

    def _stack(self, spec: Any, name: str) -> None:
        spec.position_encodings.encodings = self._tensors[f"{name}.embed_positions.weight"]
        self._norm(spec.layer_norm, f"{name}.layer_norm")
        for index, layer in enumerate(spec.layer):
            prefix = f"{name}.layers.{index}"
            self._attention(layer.self_attention, f"{prefix}.self_attn", "qkv")
            self._norm(layer.ffn.layer_norm, f"{prefix}.final_layer_norm")
            self._linear(layer.ffn.linear_0, f"{prefix}.fc1")
            self._linear(layer.ffn.linear_1, f"{prefix}.fc2")

    def _attention(self, spec: Any, name: str, *fused: str) -> None:
        """Each of `fused` lists the projections that CTranslate2 keeps as one matrix."""
        for linear, letters in zip(spec.linear, fused, strict=False):
            self._linear(linear, *(f"{name}.{letter}_proj" for letter in letters))
        self._linear(spec.linear[-1], f"{name}.out_proj")
        self._norm(spec.layer_norm, f"{name}_layer_norm")

    def _linear(self, spec: Any, *names: str) -> None:
        weights = [self._tensors[f"{name}.weight"] for name in names]
        biases = [  # the key projections have none
            self._tensors.get(f"{name}.bias", np.zeros(len(weight), weight.dtype))
            for name, weight in zip(names, weights, strict=True)
        ]
        spec.weight, spec.bias = np.concatenate(weights), np.concatenate(biases)

    def _norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"]
