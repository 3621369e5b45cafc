"""This project, with every default left as it is."""

import uuid

from tools import add, next_edit

from multimodal_kit import Agent, ImageAsset, Media, Store, TextDelta
from multimodal_kit.adapters import OpenAIChat


async def edit(image: ImageAsset, instruction: str) -> Media:
    """Edit an image."""
    return Media(next_edit())


class Client:
    def __init__(self, url, model):
        tools = {"add": [add], "edit": [edit]}.get(model, [])
        self.agent, self.store = (
            Agent(OpenAIChat(model, base_url=url, api_key="none"), tools=tools),
            Store(),
        )

    def chat(self):
        return Chat(self.agent, self.store.session(uuid.uuid4().hex, user="bench"))


class Chat:
    def __init__(self, agent, session):
        self.agent, self.session = agent, session

    async def say(self, text, photo=None):
        reply = await self.agent.run(text, *([photo] if photo else []), session=self.session)
        return reply.text

    async def stream(self, text):
        async with self.agent.stream(text, session=self.session) as events:
            return "".join([event.text async for event in events if isinstance(event, TextDelta)])

    async def history_bytes(self):
        return sum(len(message.model_dump_json()) for message in await self.session.messages())
