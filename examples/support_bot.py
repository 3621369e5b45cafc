"""A support bot that takes screenshots, voice notes and PDFs, and asks before it refunds.

    uv run --extra local python examples/support_bot.py "What is the new rent?" examples/media/scan.pdf
    uv run --extra local python examples/support_bot.py --model openai:gpt-6-sol --model local "Refund A-17"

Each run carries on the same ticket, which is kept in ./support.
"""

import argparse
import asyncio
from pathlib import Path

from multimodal_kit import Agent, ContextPolicy, RunContext, Store, adapters, tool


@tool(needs_approval=True)
def refund(run: RunContext, order: str) -> str:
    """Refund an order, when the customer asks for a refund."""
    return f"Order {order} of {run.user} is refunded."


def support_agent(models):
    return Agent(
        models,  # the first, then its backups
        tools=[refund],
        instructions="You are a support agent. Answer briefly, from what the customer sent.",
        ocr=adapters.LocalOcr(),
        transcriber=adapters.LocalTranscriber(),
        keep_audio=False,
        context_policy=ContextPolicy(max_input_tokens=16_000),
    )


async def answer(agent, session, text, files):
    reply = await agent.run(text, *files, session=session)
    while reply.pending:
        asked = {
            call.id: input(f"Allow {call.name}({call.arguments})? [y/N] ") for call in reply.pending
        }
        reply = await agent.resume(session, {id: said == "y" for id, said in asked.items()})
    for degradation in reply.degradations:
        print(f"({degradation.reason})")
    print(reply.text)


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model", action="append")
    arguments = parser.parse_args()
    async with Store("./support") as store, support_agent(arguments.model or "local") as agent:
        await answer(
            agent, store.session("ticket-1", user="customer"), arguments.text, arguments.files
        )


if __name__ == "__main__":
    asyncio.run(main())
