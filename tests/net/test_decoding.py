"""Base64 that is decoded in pieces."""

import base64
import random

import pytest

from multimodal_kit.net import from_base64

SPELLINGS = [
    base64.b64encode,
    base64.encodebytes,
    lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
    lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
]


@pytest.mark.parametrize("spell", SPELLINGS)
@pytest.mark.parametrize("size", [0, 1, 2, 3, *range(196_606, 196_611), 1_000_001])
def test_any_spelling_and_length_gives_the_same_bytes(spell, size):
    data = random.Random(size).randbytes(size)
    text = spell(data).decode()
    assert from_base64(text) == from_base64(f"head,{text}", 5) == data


@pytest.mark.parametrize("text", ["AAAAA", "AA*A", "AAé=", "AA==AAAA"])
def test_damaged_base64_is_refused(text):
    with pytest.raises(ValueError, match=r"base64|ASCII|padding"):
        from_base64(text)
