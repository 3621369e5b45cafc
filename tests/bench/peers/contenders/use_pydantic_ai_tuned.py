"""pydantic-ai as a careful engineer would set it up.

Pictures are shrunk on arrival, and only the upload and the latest result are kept. It cannot get an
older picture or an original back, so it shows the least that can be sent.
"""

import io
from dataclasses import replace

import use_pydantic_ai as plain
from PIL import Image
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ToolReturnPart
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from tools import next_edit


def shrunk(data):
    image, buffer = Image.open(io.BytesIO(data)), io.BytesIO()
    image.thumbnail((1238, 1238))
    image.convert("RGB").save(buffer, "JPEG", quality=85)
    return BinaryContent(buffer.getvalue(), media_type="image/jpeg")


async def edit(image: str, instruction: str) -> BinaryContent:
    """Edit an image."""
    return shrunk(next_edit())


async def latest_only(messages):
    results = [
        part for message in messages for part in message.parts if isinstance(part, ToolReturnPart)
    ]
    old = {id(part) for part in results[:-1]}
    return [
        replace(
            message,
            parts=[
                replace(p, content="[an earlier version]") if id(p) in old else p
                for p in message.parts
            ],
        )
        for message in messages
    ]


class Client:
    def __init__(self, url, model):
        model = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key="none"))
        self.agent = Agent(model, tools=[edit], capabilities=[ProcessHistory(latest_only)])

    def chat(self):
        return Chat(self.agent)


class Chat(plain.Chat):
    async def say(self, text, photo=None):
        result = await self.agent.run(
            [text, shrunk(photo.read_bytes())] if photo else text, message_history=self.history
        )
        self.history = result.all_messages()
        return result.output
