"""A session on the application's own adapter and transport, with no Agent.

The "model" is a service that names a picture's average colour, and the transport is a line of JSON
each way over a socket.
"""

import asyncio
import base64
import io
import json
from pathlib import Path

from PIL import Image

from multimodal_kit import Capabilities, GenerateResponse, Message, ResponseEnd, Store

PHOTO = Path(__file__).parent / "media" / "landscape.jpg"
MAX_LINE = 1 << 24


async def colour_service(reader, writer):
    images = json.loads(await reader.readline())["images"]
    image = Image.open(io.BytesIO(base64.b64decode(images[-1])))
    colour = "#" + image.convert("RGB").resize((1, 1)).tobytes().hex()
    writer.write(
        json.dumps({"text": f"I got {image.width}x{image.height}, mostly {colour}."}).encode()
        + b"\n"
    )
    writer.close()


class SocketAdapter:
    id = "mine:colours"
    capabilities = Capabilities(max_image_side=256, tools=False)

    def __init__(self, port):
        self.port = port

    async def generate(self, request):
        # Each media part's bytes are in request.media, already fitted to the capabilities.
        parts = [part for message in request.messages for part in message.media]
        images = [base64.b64encode(request.media[part.key].data).decode() for part in parts]
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(
            json.dumps({"text": request.messages[-1].text, "images": images}).encode() + b"\n"
        )
        answer = json.loads(await reader.readline())
        writer.close()
        return GenerateResponse(Message.assistant(answer["text"]), model=self.id)

    async def stream(self, request):
        yield ResponseEnd(await self.generate(request))


async def main():
    async with await asyncio.start_server(colour_service, "127.0.0.1", 0, limit=MAX_LINE) as server:
        adapter = SocketAdapter(server.sockets[0].getsockname()[1])
        session = Store().session("colours", user="demo")
        photo = await session.assets.add(PHOTO)
        for message in Message.user("What colour is this?", photo), Message.user("Look again."):
            async with session.turn():
                await session.append(message)
                await session.append(await adapter.generate(await session.prepare(adapter)))
    for message in await session.messages():
        print(f"{message.role}: {message.text}", *(part.key for part in message.media))


if __name__ == "__main__":
    asyncio.run(main())
