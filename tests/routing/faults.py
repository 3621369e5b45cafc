"""A Chat Completions server that fails a share of its calls, and a run of turns against it."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web

from multimodal_kit import Agent, ModalityRouter, ProviderError, Store, TextDelta
from multimodal_kit.adapters import OpenAIChat
from multimodal_kit.testing import check_request

FAULTS = ("429", "500", "stall", "cut")


def answer_to(ticket):
    return f"Ticket {ticket} is filed, and someone will look into it before the week is out."


def next_message(messages):
    """File the latest ticket, then say so. Asked for the rest of an answer, it begins again."""
    start = max(
        i for i, m in enumerate(messages) if m["role"] == "user" and "ticket " in str(m["content"])
    )
    ticket = int(str(messages[start]["content"]).rpartition("ticket ")[2].split(".")[0])
    if any(message["role"] == "tool" for message in messages[start:]):
        return [{"content": f"{word} "} for word in answer_to(ticket).split()], "stop"
    function = {"name": "file", "arguments": json.dumps({"ticket": ticket})}
    return [
        {"tool_calls": [{"index": 0, "id": f"call_{ticket}", "function": function}]}
    ], "tool_calls"


@asynccontextmanager
async def flaky_server(share, seed, counts):
    dice = random.Random(seed)

    async def complete(request):
        body = await request.json()
        fault = dice.choice(FAULTS) if dice.random() < share else "none"
        counts[fault] += 1
        if fault in ("429", "500"):
            return web.json_response(
                {"error": {"message": "no"}}, status=int(fault), headers={"retry-after": "0"}
            )
        deltas, finish = next_message(body["messages"])
        if body.get("stream"):
            choices = [
                *({"delta": delta} for delta in deltas),
                {"delta": {}, "finish_reason": finish},
            ]
            pieces = [f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices] + [
                "data: [DONE]\n\n"
            ]
        else:
            message = {
                **deltas[0],
                "content": "".join(delta.get("content", "") for delta in deltas),
            }
            pieces = list(json.dumps({"choices": [{"message": message, "finish_reason": finish}]}))
        kind = "text/event-stream" if body.get("stream") else "application/json"
        response = web.StreamResponse(headers={"content-type": kind})
        await response.prepare(request)
        sent = len(pieces) if fault == "none" else dice.randrange(len(pieces) - 1)
        await response.write("".join(pieces[:sent]).encode())
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "cut":
            request.transport.close()
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def run_turns(sessions, turns_each, share=0.3, seed=1):
    """Assert that each turn ends whole or in a typed error. Returns what happened, counted."""
    counts, filed, store = Counter(), Counter(), Store()

    async def file(ticket: int):
        filed[ticket] += 1

    async def turn(agent, session, ticket):
        try:
            async with agent.stream(f"File ticket {ticket}.", session=session) as stream:
                events = [event async for event in stream]
        except ProviderError as error:
            counts[type(error).__name__] += 1
        else:
            reply = events[-1].reply
            text = "".join(event.text for event in events if isinstance(event, TextDelta))
            assert text.strip() == reply.text.strip() == answer_to(ticket)
            assert (await session.messages())[-1].text == reply.text
            assert filed[ticket] == 1
            counts["answered after a fallback" if reply.degradations else "answered"] += 1
        model = agent.router.models[0]
        check_request(await session.prepare(model), model.capabilities)

    async def converse(agent, number):
        session = store.session(str(number), user="alice")
        for ticket in range(number * turns_each, (number + 1) * turns_each):
            await turn(agent, session, ticket)

    async with flaky_server(share, seed, counts) as url:
        options = {"base_url": url, "api_key": "", "stall_timeout": 1, "timeout": 1}
        async with (
            OpenAIChat("first", **options) as first,
            OpenAIChat("backup", **options) as backup,
        ):
            agent = Agent(ModalityRouter([first, backup], rest=0.2), tools=[file])
            await asyncio.gather(*(converse(agent, number) for number in range(sessions)))
    assert max(filed.values()) == 1
    return counts
