"""The public types as an application uses them. It is never run: test_types.py has it checked.

A line that must be an error says so in an ignore comment, and an unused comment is an error too.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from dataclasses import dataclass
from typing import Literal, assert_type

from pydantic import BaseModel

from multimodal_kit import Agent, Message, RunContext, Session, TurnEnd, run_sync


class Invoice(BaseModel):
    total: float


@dataclass
class Shop:
    name: str


def greeting(run: RunContext[Shop]) -> str:
    return run.deps.name


async def outputs(session: Session) -> None:
    assert_type((await Agent("local").run("Hi", deps=3)).output, str)
    assert_type((await Agent("local", output_type=list[Invoice]).run("Hi")).output, list[Invoice])
    agent = Agent("local", output_type=Invoice | None)
    assert_type((await agent.run(session=session)).output, Invoice | None)
    assert_type((await agent.with_options(max_rounds=2).run("Hi")).output, Invoice | None)
    assert_type((await agent.with_options(output_type=int).run("Hi")).output, int)
    choice = Agent("local", output_type=Literal["yes", "no"])
    assert_type(choice.run_sync("Hi").output, Literal["yes", "no"])
    async with agent.stream("Hi") as events:
        async for event in events:
            if isinstance(event, TurnEnd):
                assert_type(event.reply.output, Invoice | None)
    assert_type(events.reply.output, Invoice | None)


async def deps(session: Session) -> None:
    agent = Agent("local", deps_type=Shop)
    await agent.run("Hi", deps=Shop("Ann's"))
    await agent.run("Hi", deps="Ann's")  # type: ignore[arg-type]
    agent.stream("Hi", deps=3)  # type: ignore[arg-type]
    await agent.resume(session, {}, deps=3)  # type: ignore[arg-type]
    await Agent("local", instructions=greeting).run("Hi", deps=3)  # type: ignore[arg-type]


def sync(session: Session) -> None:
    assert_type(run_sync(session.messages()), list[Message])
    with Agent("local", output_type=Invoice).stream("Hi") as events:
        for event in events:
            if isinstance(event, TurnEnd):
                assert_type(event.reply.output, Invoice)
