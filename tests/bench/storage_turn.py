"""The CPU time of one turn on each back end, and of LangGraph with its SQLite checkpointer.

python -m tests.bench.storage_turn [--peer PYTHON_WITH_LANGGRAPH] [BACKEND ...]

Both sides get a model that answers at once: it calls one tool, then replies. Each session has ten
turns. LangGraph runs the smallest graph that does this, with its default durability.
"""

import argparse
import asyncio
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

TURNS, BATCHES = 200, 5


async def measure(name, turn):
    for number in range(20):
        await turn(f"warm{number // 10}")
    cpu, wall = [], []
    for batch in range(BATCHES):
        started = time.process_time(), time.perf_counter()
        for number in range(TURNS):
            await turn(f"{batch}-{number // 10}")
        cpu.append((time.process_time() - started[0]) / TURNS * 1000)
        wall.append((time.perf_counter() - started[1]) / TURNS * 1000)
    cpu, wall = statistics.median(cpu), statistics.median(wall)
    print(f"{name:20} {cpu:6.2f} ms CPU {wall:7.2f} ms elapsed", flush=True)


async def weather(city: str) -> str:
    """Tell the weather."""
    return f"Sunny in {city}."


async def ours(name, folder):
    from multimodal_kit import Agent, Capabilities, GenerateResponse, Message, Store
    from multimodal_kit.testing import call
    from tests.storage.backends import arguments_for

    class Model:
        id, capabilities = "instant", Capabilities()

        async def generate(self, request):
            asked = request.messages[-1].role == "user"
            message = Message.assistant(call("weather", city="Oslo") if asked else "It is sunny.")
            return GenerateResponse(message, finish_reason="tool_calls" if asked else "stop")

    agent = Agent(Model(), tools=[weather])
    async with Store(**arguments_for(name, folder)) as store:
        await measure(name, lambda id: agent.run("Weather?", session=store.session(id, user="a")))


async def langgraph(folder):
    from uuid import uuid4

    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    async def model(state):
        if state["messages"][-1].type != "human":
            return {"messages": [AIMessage("It is sunny.")]}
        made = {"name": "weather", "args": {"city": "Oslo"}, "id": uuid4().hex}
        return {"messages": [AIMessage("", tool_calls=[made])]}

    graph = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([weather]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    async with AsyncSqliteSaver.from_conn_string(str(folder / "graph.db")) as saver:
        app, question = graph.compile(checkpointer=saver), {"messages": [("user", "Weather?")]}
        await measure(
            "langgraph", lambda id: app.ainvoke(question, {"configurable": {"thread_id": id}})
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "backends", nargs="*", default=["memory", "folder", "encrypted folder", "servers"]
    )
    parser.add_argument("--peer")
    arguments = parser.parse_args()
    for name in arguments.backends:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(
                langgraph(Path(folder)) if name == "langgraph" else ours(name, Path(folder))
            )
    if arguments.peer:
        subprocess.run([arguments.peer, __file__, "langgraph"], check=True)
