"""Chat Completions: OpenAI's, and that of the many services that copy it."""

from multimodal_kit.adapters.catalog import PDF, WAV_AND_MP3
from multimodal_kit.adapters.chat.openai import OpenAIAdapter
from multimodal_kit.adapters.openai_chat.decode import ChatDecoder
from multimodal_kit.adapters.openai_chat.encode import ChatEncoder


class OpenAIChat(OpenAIAdapter):
    """A model behind Chat Completions. Name a `provider`, or give any server's `base_url`."""

    api = "openai-chat"
    encoder = ChatEncoder
    decoder = ChatDecoder

    def carries(self, mime_type: str) -> bool:
        if mime_type.startswith("video/"):
            return self.preset.video
        return mime_type.startswith("image/") or mime_type in PDF | WAV_AND_MP3

    def can_upload(self, mime_type: str) -> bool:
        return mime_type in PDF
