"""A gateway on uvicorn, and clients that call it as a front end would."""

import asyncio
from base64 import b64encode
from contextlib import asynccontextmanager
from pathlib import Path

import httpx

from multimodal_kit import Agent, Store
from multimodal_kit.events import parse_event
from multimodal_kit.testing import ScriptedModel
from multimodal_kit.web import Gateway
from tests.interop.hosting import hosted

MEDIA = Path(__file__).parents[2] / "examples" / "media"
LOGO = (MEDIA / "logo.png").read_bytes()
SECRET = "not a secret: it signs tests' links"
UPLOAD = "user_upload_001"


def authenticate(request):
    """The token is the user's name."""
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None


def gateway(agent=None, store=None, **options):
    agent = agent or Agent(ScriptedModel("Hello there.", repeat=True))
    options = {"authenticate": authenticate, "secret": SECRET, **options}
    return Gateway(agent, store or Store(), **options)


def text(words):
    return {"type": "text", "text": words}


def key(name):
    return {"type": "key", "key": name}


def inline(data, **fields):
    return {"type": "base64", "data": b64encode(data).decode(), **fields}


def form(*parts, conversation="c", **fields):
    parts = [text(part) if isinstance(part, str) else part for part in parts]
    return {"conversation_id": conversation, "parts": parts, **fields}


def events_of(response):
    assert response.status_code == 200, response.text
    return [parse_event(line) for line in response.text.splitlines()]


def refusal(response):
    if response.url.path.startswith("/v1/"):  # its errors are in OpenAI's form
        return response.status_code, response.json()["error"]["code"]
    error = parse_event(response.content)
    return response.status_code, error.code


class Client(httpx.AsyncClient):
    def __init__(self, url, user="alice"):
        headers = {"authorization": f"Bearer {user}"} if user else {}
        super().__init__(base_url=url, headers=headers, timeout=120, trust_env=False, verify=False)

    async def send_parts(self, *parts, **fields):
        return await self.post("/stream", json=form(*parts, **fields))

    async def say(self, *parts, **fields):
        return events_of(await self.send_parts(*parts, **fields))

    async def upload(self, data, conversation="c", **query):
        return await self.post(f"/conversations/{conversation}/assets", content=data, params=query)

    async def history(self, conversation="c", **query):
        return (await self.get(f"/conversations/{conversation}", params=query)).json()

    async def media(self, link, **options):
        return await self.get(self.base_url.join(link["url"]), **options)


@asynccontextmanager
async def serving(app, prefix=""):
    async with hosted(lambda url: app) as url, Client(url + prefix) as client:
        yield client


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
