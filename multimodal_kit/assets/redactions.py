"""Keeps signed URLs and temporary paths out of a turn's history and its trace.

A tool may repeat such an address in its result, and anyone who read it there could fetch the file.
So each one that is given out during a turn is noted, and is replaced by its asset's key.
"""

from contextvars import ContextVar

from pydantic_core import to_json

from multimodal_kit.messages import Message


class UrlRedactions(dict[str, str]):
    """The key that each signed URL or temporary path stands for."""

    def replaced(self, json: bytes) -> bytes:
        for address, key in list(self.items()):
            written = to_json(address)[1:-1]
            # A tool's structured result is JSON inside JSON.
            for form in written, to_json(written.decode())[1:-1]:
                json = json.replace(form, f"asset:{key}".encode())
        return json

    def withheld(self, message: Message) -> Message:
        json = to_json(message, exclude_none=True)
        replaced = self.replaced(json)
        return message if replaced == json else Message.model_validate_json(replaced)


current_redactions: ContextVar[UrlRedactions | None] = ContextVar("redactions", default=None)


def register_address(address: str, key: str) -> None:
    if (redactions := current_redactions.get()) is not None:
        redactions[address] = key
