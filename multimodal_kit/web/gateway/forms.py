"""The JSON that a client may send, and how it becomes a prompt.

No form has a field for a user, a role or a local path, and unknown fields are refused. So a client
can speak only as itself, and can name only its own assets or public URLs.
"""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, Field, StrictBool, ValidationError, field_validator, model_validator

from multimodal_kit._value import Value
from multimodal_kit.assets import Asset, Media, is_url
from multimodal_kit.limits import GatewayLimits
from multimodal_kit.messages import Modality
from multimodal_kit.sessions import Session
from multimodal_kit.web.admission import RequestRefused

Form = TypeVar("Form", bound=BaseModel)
_SPARE_VALUES = 1000
Name = Annotated[str, Field(min_length=1, max_length=255)]
Decisions = dict[Name, StrictBool | Annotated[str, Field(max_length=2000)]]


class TextInput(Value):
    type: Literal["text"]
    text: str


class KeyInput(Value):
    type: Literal["key"]
    key: Name


class UrlInput(Value):
    type: Literal["url"]
    url: str = Field(repr=False)
    filename: Name | None = None

    @field_validator("url")
    @classmethod
    def _on_the_web(cls, url: str) -> str:
        if not is_url(url):
            raise ValueError("it must start with http://, https:// or data:")
        return url


class Base64Input(Value):
    type: Literal["base64"]
    data: str = Field(repr=False)
    filename: Name | None = None
    mime_type: Name | None = None


InputPart = Annotated[TextInput | KeyInput | UrlInput | Base64Input, Field(discriminator="type")]


class TurnForm(Value):
    conversation_id: str
    output_modalities: tuple[Modality, ...] = Field(("text",), min_length=1, max_length=3)
    idempotency_key: Name | None = None


class StreamForm(TurnForm):
    parts: list[InputPart]


class ResumeForm(TurnForm):
    decisions: Decisions


class RewindForm(Value):
    message_id: Name
    erase: StrictBool = False


class ForkForm(Value):
    id: str
    before: Name | None = None


class TitleForm(Value):
    title: str = Field(max_length=200)


class ResultForm(Value):
    """A deferred call's result, or why it has none."""

    parts: list[InputPart] | None = None
    error: str | None = Field(None, min_length=1, max_length=2000)

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.parts is None) == (self.error is None):
            raise ValueError("give either parts or error")
        return self


def parsed(kind: type[Form], json: str | bytes, limits: GatewayLimits) -> Form:
    """Validate a form. A refusal names the first few faults, and never quotes the client's values."""
    json = json.encode() if isinstance(json, str) else json
    if _has_more_values(json, _SPARE_VALUES + 5 * limits.max_parts):
        raise RequestRefused(
            "too_large", "The request has too many values (GatewayLimits.max_parts). Send fewer."
        )
    try:
        return kind.model_validate_json(json)
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:80] or 'body'}: {fault['msg'][:200]}"
            for fault in error.errors(include_input=False)[:3]
        )
        raise RequestRefused(
            "bad_request", f"The request is not valid. {'; '.join(faults)}"
        ) from None


def _has_more_values(json: bytes, most: int) -> bool:
    """Estimate the number of values from the commas outside strings, because validating millions of
    them would stall the worker.
    """
    if json.count(b",") <= most:
        return False
    pieces = json.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * most)
    return sum(piece.count(b",") for piece in pieces[::2]) > most


async def prompt_of(
    parts: Sequence[InputPart], session: Session, limits: GatewayLimits
) -> list[str | Media | Asset]:
    """A message's parts as the inputs of a turn, after checking their number and length."""
    if len(parts) > limits.max_parts:
        raise RequestRefused(
            "too_large",
            f"A message holds up to {limits.max_parts} parts (GatewayLimits.max_parts). Send fewer.",
        )
    if sum(len(part.text) for part in parts if part.type == "text") > limits.max_text:
        raise RequestRefused(
            "too_large",
            f"A message holds up to {limits.max_text:,} characters (GatewayLimits.max_text). "
            "Upload a longer text as a file.",
        )
    if not any(part.type != "text" or part.text.strip() for part in parts):
        raise RequestRefused("bad_request", "The message is empty. Give text, media or both.")
    return [await _input(part, session) for part in parts]


async def _input(part: InputPart, session: Session) -> str | Media | Asset:
    match part:
        case TextInput():
            return part.text
        case KeyInput():
            return await session.assets.get(part.key)
        case UrlInput():
            return Media.from_url(part.url, filename=part.filename)
        case Base64Input():
            # A browser's FileReader gives the data: URL already.
            url = part.data if part.data.startswith("data:") else f"data:;base64,{part.data}"
            return Media.from_url(url, filename=part.filename, mime_type=part.mime_type)
