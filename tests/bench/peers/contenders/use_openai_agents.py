"""Its Chat Completions model does not show a tool's image to the model, so `design` skips it."""

import json

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from tools import add

set_tracing_disabled(True)


class Client:
    def __init__(self, url, model):
        llm = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url, api_key="none"))
        self.agent = Agent("bench", model=llm, tools=[function_tool(add)] if model == "add" else [])

    def chat(self):
        return Chat(self.agent)


class Chat:
    def __init__(self, agent):
        self.agent, self.history = agent, []

    async def say(self, text):
        result = await Runner.run(self.agent, [*self.history, {"role": "user", "content": text}])
        self.history = result.to_input_list()
        return result.final_output

    async def stream(self, text):
        result = Runner.run_streamed(self.agent, [*self.history, {"role": "user", "content": text}])
        raw = [
            event.data
            async for event in result.stream_events()
            if event.type == "raw_response_event"
        ]
        self.history = result.to_input_list()
        return "".join(event.delta for event in raw if event.type == "response.output_text.delta")

    async def history_bytes(self):
        return len(json.dumps(self.history))
