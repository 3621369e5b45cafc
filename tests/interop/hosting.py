"""Real servers on loopback, and agents that follow a script."""

import asyncio
import socket
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from PIL import ImageOps

from multimodal_kit import Agent, ImageAsset, Media, StorageError
from multimodal_kit.testing import ScriptedModel

UPLOAD = "user_upload_001"
USERS = {"Bearer a": "alice", "Bearer b": "bob"}
ALICE, BOB = ({"authorization": token} for token in USERS)


def authenticate(request):
    return USERS.get(request.headers.get("authorization"))


async def invert(image: ImageAsset) -> Media:
    """Invert an image's colours."""
    return Media(ImageOps.invert(await image.to_pil()))


def fail_storage(store, monkeypatch):
    async def fail(*arguments):
        raise StorageError("The database at /srv/private is gone.")

    monkeypatch.setattr(store.backend.db, "read", fail)


class Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def hosted(make_app):
    """Serve the app that `make_app` gives for its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = Server(uvicorn.Config(make_app(url), log_config=None, timeout_graceful_shutdown=2))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = True
            await serving


async def use(tools, *calls, media=(), session=None):
    """One turn in which a model makes these calls in order. Gives the reply and their results."""
    model = ScriptedModel(*calls, "Done.")
    reply = await Agent(model, tools=tools).run("Go", *media, session=session)
    messages = await reply.session.messages()
    return reply, [result for m in messages for result in m.tool_results][-len(calls) :]
