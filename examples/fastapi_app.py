"""A FastAPI application with its own login, which mounts the gateway and its page at /chat.

    uv run --extra local --extra web --with fastapi python examples/fastapi_app.py

It prints a link that logs in a made-up user. MODEL names another model; conversations are kept in
./chats.
"""

import os
import secrets
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import RedirectResponse
from PIL import ImageOps

from multimodal_kit import Agent, ImageAsset, Media, Store, adapters, tool
from multimodal_kit.voice import VoiceSession
from multimodal_kit.web import Gateway

LOGINS = {secrets.token_urlsafe(): "alice"}  # stands in for your accounts


async def grayscale(image: ImageAsset) -> Media:
    """Make a black-and-white copy of an image."""
    return Media(ImageOps.grayscale(await image.to_pil()))


@tool(needs_approval=True)
def order_print(image: ImageAsset) -> str:
    """Order a paper print of an image."""
    return f"A print of {image.key} is ordered."


def current_user(request: Request) -> str | None:
    return LOGINS.get(request.cookies.get("login"))


store = Store("./chats")
agent = Agent(
    os.environ.get("MODEL", "local"),
    tools=[grayscale, order_print],
    instructions="Answer briefly. To show a file, write ![](asset:KEY).",
    transcriber=adapters.LocalTranscriber(),
    speaker=adapters.LocalSpeaker(),
)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with store, agent:
        yield


app = FastAPI(lifespan=lifespan)
gateway = Gateway(
    agent,
    store,
    authenticate=current_user,
    secret=secrets.token_bytes(32),  # with several workers, give each the same one
    voice=VoiceSession,
    page=True,
)
app.mount("/chat", gateway)


@app.get("/login/{code}")
def log_in(code: str) -> RedirectResponse:
    if code not in LOGINS:
        raise HTTPException(401, "Open the link that the server printed.")
    response = RedirectResponse("/chat/")
    response.set_cookie("login", code, httponly=True, samesite="lax")
    return response


if __name__ == "__main__":
    port = int(os.environ.get("PORT", 8000))
    for code in LOGINS:
        print(f"http://127.0.0.1:{port}/login/{code}", flush=True)
    uvicorn.run(app, port=port, log_level="warning")
