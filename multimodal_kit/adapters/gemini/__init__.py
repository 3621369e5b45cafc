"""The Gemini API's generateContent."""

from datetime import UTC, datetime, timedelta

from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.gemini.decode import GeminiDecoder
from multimodal_kit.adapters.gemini.encode import GeminiEncoder
from multimodal_kit.adapters.hosted import HostedAdapter
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import MediaRejectedError, ProviderError
from multimodal_kit.messages import Attachment
from multimodal_kit.net import Call, Response
from multimodal_kit.protocols import ProviderFile

_FILE_LIFETIME = timedelta(hours=48)


class GeminiService(HostedAdapter):
    """What the adapters for chat, images and speech share."""

    default_provider = "gemini"
    key_header = "x-goog-api-key"

    def dialect(self, preset: Preset) -> Preset:
        if "aiplatform.googleapis.com" in self.endpoint.base_url:
            return Preset(preset.name)  # Vertex AI has neither `store` nor a Files API
        return preset


class Gemini(GeminiService, ChatAdapter):
    """A Gemini model: text, images, audio, video and PDFs in; text, images and speech out."""

    api = "gemini"
    encoder = GeminiEncoder
    decoder = GeminiDecoder

    def can_upload(self, mime_type: str) -> bool:
        return True

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile:
        """The provider decides how long a file lasts."""
        expires_at = datetime.now(UTC) + _FILE_LIFETIME
        finalize = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"}
        address = await self._start_upload(attachment)
        sent = await self.service.send(Call(address, content=attachment.data, headers=finalize))
        with sent.reading() as data:
            file = data["file"]
            name, uri, state = file["name"], file["uri"], file.get("state")
        if state == "PROCESSING":
            answer = await self.service.poll(Call(name, "GET"), lambda r: _state(r) != "PROCESSING")
            state = _state(answer)
        if state == "FAILED":
            raise MediaRejectedError(
                f"{self.id} could not process an uploaded {attachment.mime_type} file. "
                "Check that it plays or opens, or convert it."
            )
        return ProviderFile(account=self.account, id=name, uri=uri, expires_at=expires_at)

    async def _start_upload(self, attachment: Attachment) -> str:
        root, _, version = self.endpoint.base_url.rstrip("/").rpartition("/")
        headers = {
            "x-goog-upload-protocol": "resumable",
            "x-goog-upload-command": "start",
            "x-goog-upload-header-content-length": str(len(attachment.data)),
            "x-goog-upload-header-content-type": attachment.mime_type,
        }
        call = Call(f"{root}/upload/{version}/files", json={"file": {}}, headers=headers)
        address = (await self.service.send(call)).headers.get("x-goog-upload-url")
        if not address:
            raise ProviderError(f"{self.id} gave no address for an upload. Check the base_url.")
        return address


def _state(response: Response) -> object:
    with response.reading() as file:
        return file.get("state")
