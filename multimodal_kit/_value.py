"""What values are made with: a base for those with a JSON form, random ids and option checks."""

import os
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    """An immutable model whose validator is built on first use, which keeps imports quick."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")


def check_options(taker: str, given: Mapping[str, object], declared: type) -> None:
    """Refuse keyword arguments that the `TypedDict` lacks, as a plain signature would."""
    if unknown := given.keys() - declared.__annotations__.keys():
        raise TypeError(f"{taker} has no option {', '.join(sorted(unknown))}.")


def new_id() -> str:
    """128 random bits, in hexadecimal."""
    return os.urandom(16).hex()
