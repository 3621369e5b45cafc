"""The base of every value that has a JSON form."""

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    """An immutable model whose validator is built on first use, which keeps imports quick."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")
