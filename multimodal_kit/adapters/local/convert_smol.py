"""Converts the SmolVLM and SmolLM2 families from their publisher's weights to 8-bit GGUF.

llama.cpp's own converter needs PyTorch. These families need only a renaming of their tensors and
one permutation, which NumPy can do.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from multimodal_kit._imports import needs_extra
from multimodal_kit.errors import ConfigurationError

with needs_extra("local", "Converting a model"):
    import gguf
    import numpy as np
    from numpy.typing import NDArray

Tensor = NDArray[np.float32]
Config = dict[str, Any]
_Q8 = gguf.GGMLQuantizationType.Q8_0
_PRE_TOKENIZERS = ["Digits", "ByteLevel"]  # the split that llama.cpp calls "smollm"
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}


def convert(name: str, fetch: Callable[[str], Path], folder: Path) -> None:
    """Write `model.gguf`, and `mmproj.gguf` for a vision model. `fetch` gives a file by name."""

    def read(filename: str) -> Any:
        return json.loads(fetch(filename).read_bytes())

    config = read("config.json")
    text = config.get("text_config", config)
    known = config.get("model_type") in ("llama", "idefics3") and not text.get("rope_scaling")
    tokenizer = read("tokenizer.json") if known else {}
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    if [step["type"] for step in steps] != _PRE_TOKENIZERS:
        raise unsupported(name)
    chat = read("tokenizer_config.json")
    if "chat_template" not in chat:
        raise ConfigurationError(f"{name} has no chat template. Use its Instruct version.")
    weights = _Safetensors(fetch("model.safetensors"))
    with _writing(folder / "model.gguf", "llama") as writer:
        _describe_text_model(writer, text)
        _add_tokenizer(writer, tokenizer, chat)
        _add_text_weights(writer, weights, text)
    if "vision_config" in config:
        with _writing(folder / "mmproj.gguf", "clip") as writer:
            _describe_vision_model(writer, config, read("preprocessor_config.json"))
            _add_vision_weights(writer, weights, config["vision_config"])


def unsupported(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} holds no GGUF file, and is not one of the models that are converted here "
        "(SmolVLM-256M, SmolVLM-500M and SmolLM2). Name a GGUF build of it instead; such "
        "repositories usually end in -GGUF."
    )


class _Safetensors:
    """Reads one tensor at a time. The safetensors package needs PyTorch for bfloat16."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            self._index: Config = json.loads(file.read(length))
        self._start = 8 + length
        self.names = [name for name in self._index if name != "__metadata__"]

    def read(self, name: str) -> Tensor:
        entry = self._index[name]
        values = np.fromfile(
            self._path,
            _STORED_AS[entry["dtype"]],
            count=int(np.prod(entry["shape"])),
            offset=self._start + entry["data_offsets"][0],
        )
        if entry["dtype"] == "BF16":  # the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(entry["shape"])


@contextmanager
def _writing(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(path, architecture)
    try:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _describe_text_model(writer: gguf.GGUFWriter, text: Config) -> None:
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    writer.add_rope_dimension_count(text["hidden_size"] // text["num_attention_heads"])
    writer.add_rope_freq_base(text["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Config, chat: Config) -> None:
    controls = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | controls
    tokens = sorted(ids, key=ids.__getitem__)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_space_prefix(False)
    writer.add_bos_token_id(ids[chat["bos_token"]])
    writer.add_eos_token_id(ids[chat["eos_token"]])
    writer.add_chat_template(chat["chat_template"])


def _add_text_weights(writer: gguf.GGUFWriter, weights: _Safetensors, text: Config) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, text["num_hidden_layers"])
    rotary_heads = {"q_proj": text["num_attention_heads"], "k_proj": text["num_key_value_heads"]}
    for name in weights.names:
        if not _is_vision(name):
            tensor = weights.read(name)
            if heads := rotary_heads.get(name.split(".")[-2]):
                tensor = _interleave_halves(tensor, heads)
            _add_tensor(writer, names, name.replace("text_model.", ""), tensor)


def _interleave_halves(tensor: Tensor, heads: int) -> Tensor:
    """Transformers rotates a head's first half against its second; llama.cpp rotates neighbours."""
    halves = tensor.reshape(heads, 2, -1, tensor.shape[-1])
    return halves.transpose(0, 2, 1, 3).reshape(tensor.shape)


def _describe_vision_model(writer: gguf.GGUFWriter, config: Config, pixels: Config) -> None:
    vision = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_size(vision["image_size"])
    # One tile for each picture. The publisher's 2048 makes up to 17, which is slow on a CPU.
    # llama.cpp adds an overview even to a single tile, so it still encodes a picture twice.
    writer.add_vision_preproc_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_mean(pixels["image_mean"])
    writer.add_vision_image_std(pixels["image_std"])


def _add_vision_weights(writer: gguf.GGUFWriter, weights: _Safetensors, vision: Config) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name in filter(_is_vision, weights.names):
        _add_tensor(writer, names, name, weights.read(name))


def _is_vision(name: str) -> bool:
    return name.startswith(("model.vision_model.", "model.connector."))


def _add_tensor(
    writer: gguf.GGUFWriter, names: gguf.TensorNameMap, name: str, tensor: Tensor
) -> None:
    stem, _, suffix = name.rpartition(".")
    target = f"{names[stem]}.{suffix}"
    if tensor.ndim == 2 and "position" not in name:
        writer.add_tensor(target, gguf.quantize(tensor, _Q8), raw_dtype=_Q8)
    else:
        writer.add_tensor(target, tensor)
