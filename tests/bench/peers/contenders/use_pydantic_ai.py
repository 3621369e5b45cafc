from pydantic_ai import Agent, BinaryContent
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from tools import add, next_edit


async def edit(image: str, instruction: str) -> BinaryContent:
    """Edit an image."""
    return BinaryContent(next_edit(), media_type="image/png")


class Client:
    def __init__(self, url, model):
        provider = OpenAIProvider(base_url=url, api_key="none")
        tools = {"add": [add], "edit": [edit]}.get(model, [])
        self.agent = Agent(OpenAIChatModel(model, provider=provider), tools=tools)

    def chat(self):
        return Chat(self.agent)


class Chat:
    def __init__(self, agent):
        self.agent, self.history = agent, []

    async def say(self, text, photo=None):
        prompt = (
            [text, BinaryContent(photo.read_bytes(), media_type="image/jpeg")] if photo else text
        )
        result = await self.agent.run(prompt, message_history=self.history)
        self.history = result.all_messages()
        return result.output

    async def stream(self, text):
        async with self.agent.run_stream(text, message_history=self.history) as result:
            words = [word async for word in result.stream_text(delta=True, debounce_by=None)]
        self.history = result.all_messages()
        return "".join(words)

    async def history_bytes(self):
        return len(ModelMessagesTypeAdapter.dump_json(self.history))
