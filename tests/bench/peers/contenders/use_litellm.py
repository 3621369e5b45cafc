import litellm
from by_hand import Chat


class Client:
    def __init__(self, url, model):
        self.model, self.target = (
            model,
            {"model": f"openai/{model}", "api_base": url, "api_key": "none"},
        )

    def chat(self):
        return Chat(self)

    async def complete(self, messages, tools):
        reply = await litellm.acompletion(messages=messages, **tools, **self.target)
        return reply.choices[0].message.model_dump(exclude_none=True)

    async def words(self, messages):
        async for chunk in await litellm.acompletion(messages=messages, stream=True, **self.target):
            for choice in chunk.choices:
                yield choice.delta.content
