"""OpenAI's Responses API, used without any state on the server."""

from multimodal_kit.adapters.catalog import PDF
from multimodal_kit.adapters.chat.openai import OpenAIAdapter
from multimodal_kit.adapters.openai_responses.decode import ResponsesDecoder
from multimodal_kit.adapters.openai_responses.encode import ResponsesEncoder
from multimodal_kit.messages import IMAGE_TYPES


class OpenAIResponses(OpenAIAdapter):
    """A model behind the Responses API. Its reasoning carries over from call to call."""

    api = "openai-responses"
    encoder = ResponsesEncoder
    decoder = ResponsesDecoder

    def carries(self, mime_type: str) -> bool:
        return mime_type in IMAGE_TYPES | PDF

    can_upload = carries
