"""Stand-ins for the image services. Each checks requests and answers with its vendor's types."""

import inspect
import io
import json
from base64 import b64decode, b64encode
from email import message_from_bytes
from itertools import count

import httpx
from PIL import Image
from pydantic import TypeAdapter

from multimodal_kit.adapters import GeminiImages, Jimeng, OpenAIImages, Seedream
from tests.pictures import numbered

_numbers = count()


def b64(data):
    return b64encode(data).decode()


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def phone_photo(size=(400, 300)):
    """Stored on its side with a GPS position. Upright it is tall, with red on top."""
    image = Image.new("RGB", size, "blue")
    image.paste("red", (0, 0, size[0] // 2, size[1]))
    exif = Image.Exif()
    exif[0x0112], exif[0x8825] = 6, {1: "N", 2: (48.0, 51.0, 30.0)}
    return saved(image, "JPEG", exif=exif)


class Service:
    """`steps` are responses or exceptions to play before it answers well."""

    def __init__(self, *steps, **settings):
        self.steps, self.requests, self.made = list(steps), [], []
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._handle))
        self.generator = self.connect(http_client=client, **settings)

    def _handle(self, request):
        self.requests.append(request)
        step = self.steps.pop(0) if self.steps else None
        if isinstance(step, Exception):
            raise step
        return step or httpx.Response(200, json=self.answer(request))

    def make(self):
        self.made.append(numbered(next(_numbers)))
        return b64(self.made[-1])

    @property
    def images(self):
        return [Image.open(io.BytesIO(data)) for data in self.files]


class OpenAI(Service):
    def connect(self, **settings):
        return OpenAIImages("gpt-image-2.6-flare", api_key="key", **settings)

    def answer(self, request):
        from openai.types import ImagesResponse, image_edit_params, image_generate_params

        self.files, self.mask = [], None
        if request.url.path == "/v1/images/generations":
            self.body = json.loads(request.content)
            shape = TypeAdapter(image_generate_params.ImageGenerateParamsNonStreaming)
            assert shape.validate_python(self.body) == self.body
        else:
            assert request.url.path == "/v1/images/edits"
            names = self._read_form(request)
            assert names <= image_edit_params.ImageEditParamsBase.__annotations__.keys()
        self.prompt = self.body["prompt"]
        details = {"image_tokens": 30, "text_tokens": 10}
        usage = {"input_tokens": 40, "output_tokens": 1000, "total_tokens": 1040}
        answer = {"created": 1, "data": [{"b64_json": self.make()}]}
        answer["usage"] = {**usage, "input_tokens_details": details}
        return ImagesResponse.model_validate(answer).to_dict()

    def _read_form(self, request):
        head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
        self.body, names = {}, set()
        for part in message_from_bytes(head + request.content).get_payload():
            name = part.get_param("name", header="content-disposition").removesuffix("[]")
            data = part.get_payload(decode=True)
            names.add(name)
            if name == "image":
                self.files.append(data)
            elif name == "mask":
                self.mask = Image.open(io.BytesIO(data))
            else:
                self.body[name] = data.decode()
        return names


class Gemini(Service):
    def connect(self, **settings):
        return GeminiImages("gemini-2.5-flash-image", api_key="key", **settings)

    def answer(self, request):
        from google.genai import types

        assert request.url.path == "/v1beta/models/gemini-2.5-flash-image:generateContent"
        self.body = json.loads(request.content)
        types.GenerateContentConfig.model_validate(self.body["generationConfig"])
        *images, text = types.Content.model_validate(self.body["contents"][0]).parts
        self.files, self.prompt = [part.inline_data.data for part in images], text.text
        parts = [{"inlineData": {"mimeType": "image/png", "data": self.make()}}]
        answer = {
            "candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}],
            "usageMetadata": {
                "promptTokenCount": 10,
                "candidatesTokenCount": 1290,
                "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1290}],
            },
        }
        types.GenerateContentResponse.model_validate(answer)
        return answer


class Ark(Service):
    def connect(self, **settings):
        return Seedream("doubao-seedream-4-5-251128", api_key="key", **settings)

    def answer(self, request):
        from volcenginesdkarkruntime.resources.images import Images
        from volcenginesdkarkruntime.types.images import images as types

        assert request.url.path == "/api/v3/images/generations"
        self.body = json.loads(request.content)
        inspect.signature(Images.generate).bind(None, **self.body)
        urls = self.body.get("image", [])
        urls = [urls] if isinstance(urls, str) else urls
        self.files = [b64decode(url.partition(";base64,")[2]) for url in urls]
        self.prompt = self.body["prompt"]
        image = types.Image(url="", b64_json=self.make(), size="64x48")
        usage = types.Usage(generated_images=1, output_tokens=16384)
        return {"data": [image.model_dump()], "usage": usage.model_dump()}


class Visual(Service):
    """Jimeng has no types; this follows its API reference."""

    def connect(self, **settings):
        return Jimeng(access_key="AKTEST", secret_key="c2VjcmV0", poll_interval=0, **settings)

    def answer(self, request):
        body = json.loads(request.content)
        assert body["req_key"] == "jimeng_t2i_v40"
        if request.url.params["Action"] == "CVSync2AsyncSubmitTask":
            self.body, self.prompt = body, body["prompt"]
            self.states = ["in_queue", "generating"]
            self.files = [b64decode(data) for data in body.get("binary_data_base64", ())]
            return {"code": 10000, "data": {"task_id": "7"}}
        assert body["task_id"] == "7"
        if self.states:
            return {"code": 10000, "data": {"status": self.states.pop(0)}}
        return {"code": 10000, "data": {"status": "done", "binary_data_base64": [self.make()]}}


SERVICES = [OpenAI, Gemini, Ark, Visual]
