import json
import uuid

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from tools import add, data_url, next_edit


async def edit(image: str, instruction: str) -> list:
    """Edit an image."""
    return [{"type": "image_url", "image_url": {"url": data_url(next_edit(), "image/png")}}]


class Client:
    def __init__(self, url, model):
        llm = ChatOpenAI(model=model, base_url=url, api_key="none")
        self.agent = create_agent(
            llm, {"add": [add], "edit": [edit]}.get(model, []), checkpointer=InMemorySaver()
        )

    def chat(self):
        return Chat(self.agent)


class Chat:
    def __init__(self, agent):
        self.agent, self.config = agent, {"configurable": {"thread_id": uuid.uuid4().hex}}

    async def say(self, text, photo=None):
        content = text
        if photo:
            url = data_url(photo.read_bytes(), "image/jpeg")
            content = [
                {"type": "text", "text": text},
                {"type": "image_url", "image_url": {"url": url}},
            ]
        state = await self.agent.ainvoke(
            {"messages": [{"role": "user", "content": content}]}, self.config
        )
        return state["messages"][-1].content

    async def stream(self, text):
        turn = {"messages": [{"role": "user", "content": text}]}
        chunks = self.agent.astream(turn, self.config, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks])

    async def history_bytes(self):
        state = await self.agent.aget_state(self.config)
        return len(json.dumps([message.model_dump() for message in state.values["messages"]]))
