from by_hand import Chat
from openai import AsyncOpenAI


class Client:
    def __init__(self, url, model):
        self.model, self.create = (
            model,
            AsyncOpenAI(base_url=url, api_key="none").chat.completions.create,
        )

    def chat(self):
        return Chat(self)

    async def complete(self, messages, tools):
        reply = await self.create(model=self.model, messages=messages, **tools)
        return reply.choices[0].message.model_dump(exclude_none=True)

    async def words(self, messages):
        async for chunk in await self.create(model=self.model, messages=messages, stream=True):
            for choice in chunk.choices:
                yield choice.delta.content
