"""Anthropic's Messages API."""

from collections.abc import Mapping
from datetime import timedelta
from typing import ClassVar

from multimodal_kit.adapters.anthropic.decode import MessagesDecoder
from multimodal_kit.adapters.anthropic.encode import MessagesEncoder
from multimodal_kit.adapters.catalog import PDF
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.messages import IMAGE_TYPES, Attachment
from multimodal_kit.protocols import ProviderFile


class Anthropic(ChatAdapter):
    """A model behind the Messages API."""

    api = default_provider = "anthropic"
    key_header = "x-api-key"
    # The later version refuses a temperature even for the models that take one.
    fixed_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    encoder = MessagesEncoder
    decoder = MessagesDecoder

    def carries(self, mime_type: str) -> bool:
        return mime_type in IMAGE_TYPES | PDF

    can_upload = carries

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile:
        form = {"expires_in_seconds": int(lifetime.total_seconds())}
        return await self.post_file(attachment, form, lifetime)
