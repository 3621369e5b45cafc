"""OpenAI's Responses API, used without any state on the server."""

from dataclasses import replace

from multimodal_kit.adapters.catalog import PDF
from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.openai import OpenAIAdapter
from multimodal_kit.adapters.openai_responses.decode import ResponsesDecoder
from multimodal_kit.adapters.openai_responses.encode import ResponsesEncoder
from multimodal_kit.messages import IMAGE_TYPES, GenerateRequest, GenerateResponse


class OpenAIResponses(OpenAIAdapter):
    """A model behind the Responses API. Its reasoning carries over from call to call."""

    api = "openai-responses"
    encoder = ResponsesEncoder
    decoder = ResponsesDecoder

    def carries(self, mime_type: str) -> bool:
        return mime_type in IMAGE_TYPES | PDF

    can_upload = carries

    async def _response(
        self, request: GenerateRequest, decoder: Decoder, request_id: str | None
    ) -> GenerateResponse:
        response = await super()._response(request, decoder, request_id)
        cap = request.settings.max_output_tokens
        # llama.cpp calls an answer complete even when the cap has cut it.
        cut = cap is not None and response.usage.output_tokens == cap
        return replace(response, finish_reason="length") if cut else response
