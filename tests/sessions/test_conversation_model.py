"""Random conversations, checked after each step against a plain model of what they should hold.

The requests go through the real adapters to fakes of the four APIs, which check each one.
"""

import random
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

import pytest

from multimodal_kit import (
    Agent,
    BeforeModel,
    ContextPolicy,
    Deferred,
    HistoryError,
    Media,
    RefusedError,
    Store,
    tool,
)
from multimodal_kit.testing import check_request
from tests.adapters.chat.fakes import FAKES
from tests.pictures import numbered, text_of

ANSWER = "Hello there."
numbers = count(1)


@dataclass
class Said:
    role: str
    text: str = ""
    key: str | None = None
    """The asset that came with it. A tool's takes the alias `final`."""
    calls: bool = False
    refused: bool = False


@dataclass
class Expected:
    said: list[Said] = field(default_factory=list)
    waits_for: str | None = None
    deleted: set[str] = field(default_factory=set)
    given: set[str] = field(default_factory=set)

    def cut(self, index):
        del self.said[index:]
        self.close("interrupted")

    def close(self, result):
        if self.said and self.said[-1].calls:
            self.said.append(Said("tool", result))
        self.waits_for = None


async def draw() -> Media:
    return Media(numbered(next(numbers)), alias="final")


async def render() -> str:
    raise Deferred("job")


@tool(needs_approval=True)
async def pay() -> str:
    return "paid"


class World:
    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.store, self.servers = Store(folder), [fake() for fake in FAKES]
        self.expected = {"chat": Expected()}

    async def step(self):
        self.id = self.random.choice(list(self.expected))
        self.session, self.now = self.store.session(self.id, user="ann"), self.expected[self.id]
        self.server = self.random.choice(self.servers)
        policy = ContextPolicy(max_input_tokens=self.random.choice([2600, 20_000]))
        tools = [draw, render, pay]
        self.agent = Agent(
            self.server.adapter, tools=tools, hooks=[self.check], context_policy=policy
        )
        steps = [self.turn] * 6 + [self.rewind, self.go_on, self.resume] * 2
        steps += [self.fork, self.refused, self.delete_asset, self.delete, self.reopen]
        await self.random.choice(steps)()
        for id, expected in self.expected.items():
            await compare(self.store.session(id, user="ann"), expected)

    async def check(self, event):
        if not isinstance(event, BeforeModel):
            return
        request = event.request
        if "FLAGGED" in request.messages[-1].text:
            raise RefusedError("No.")
        check_request(request, self.server.adapter.capabilities)
        assert (request.messages[0].role, request.messages[-1].role != "assistant") == (
            "user",
            True,
        )
        allowed = {said.text.split()[0] for said in self.now.said if said.text and not said.refused}
        assert {word for word in text_of(request).split() if word.startswith("word")} <= allowed
        live = {asset.key for asset in await event.run.assets.list()}
        assert {key.partition("#")[0] for key in request.media} <= live

    def ask(self, *more):
        self.now.close("denied" if self.now.waits_for == "approval" else "interrupted")
        text = " ".join([f"word{next(numbers)}", *more])
        self.now.said.append(Said("user", text))
        return text

    async def new_key(self):
        key = (await self.session.assets.list())[-1].key
        assert key not in self.now.given
        self.now.given.add(key)
        return key

    async def turn(self):
        now, name = self.now, self.random.choice([None, None, "draw", "render", "pay"])
        self.server.calls = [(name, {})] if name else []
        upload = [numbered(next(numbers))] * (name != "draw" and self.random.random() < 0.4)
        text = self.ask("and so on " * self.random.choice([0, 120]))
        reply = await self.agent.run(text, *upload, session=self.session)
        now.said[-1].key = await self.new_key() if upload else None
        now.said += [Said("assistant", calls=True)] * bool(name)
        if name == "draw":
            now.said.append(Said("tool", key=await self.new_key()))
        now.waits_for = {"render": "deferred", "pay": "approval"}.get(name)
        now.said += [] if now.waits_for else [Said("assistant", ANSWER)]
        assert reply.finish_reason == (now.waits_for or "stop")

    async def refused(self):
        text = self.ask("FLAGGED")
        self.now.said[-1].refused = True
        with pytest.raises(RefusedError):
            await self.agent.run(text, session=self.session)

    async def go_on(self):
        last = self.now.said[-1] if self.now.said else None
        if last and (last.refused or last.key in self.now.deleted):
            return
        if last is None or last.role == "assistant":
            with pytest.raises(HistoryError):
                await self.agent.run(session=self.session)
        else:
            await self.agent.run(session=self.session)
            self.now.said.append(Said("assistant", ANSWER))

    async def resume(self):
        pending = await self.session.pending()
        decisions = {pending[0].id if pending else "call_0": True}
        if self.now.waits_for:
            await self.agent.resume(self.session, decisions)
            self.now.close("paid" if self.now.waits_for == "approval" else "true")
            self.now.said.append(Said("assistant", ANSWER))
        with pytest.raises(HistoryError):
            await self.agent.resume(self.session, decisions)

    async def rewind(self):
        if messages := await self.session.messages():
            index = self.random.randrange(max(len(messages) - 7, 0), len(messages))
            await self.session.rewind(messages[index].id, erase=self.random.random() < 0.3)
            self.now.cut(index)

    async def fork(self):
        ids = [message.id for message in await self.session.messages()]
        index = self.random.randint(len(ids) // 2, len(ids))
        if len(self.expected) < 3:
            fork = await self.session.fork(f"fork{next(numbers)}", before=[*ids, None][index])
            self.expected[fork.id] = deepcopy(self.now)
            self.expected[fork.id].cut(index)
            assert [message.id for message in await fork.messages()][:index] == ids[:index]

    async def delete_asset(self):
        if assets := await self.session.assets.list():
            self.now.deleted.add(key := self.random.choice(assets).key)
            await self.session.assets.delete(key)

    async def delete(self):
        if len(self.expected) > 1:
            await self.session.delete()
            del self.expected[self.id]

    async def reopen(self):
        await self.store.aclose()
        self.store = Store(self.folder)


async def compare(session, expected):
    messages = await session.messages()
    assert [message.role for message in messages] == [said.role for said in expected.said]
    for message, said in zip(messages, expected.said, strict=True):
        assert message.text.startswith(said.text)
        assert [part.key for part in message.media] == [said.key] * bool(said.key)
    assert len({message.id for message in messages} - {None}) == len(messages)
    keys = [said.key for said in expected.said if said.key and said.key not in expected.deleted]
    assets = await session.assets.list()
    assert [asset.key for asset in assets] == keys
    drawn = [said.key for said in expected.said if said.key and said.role == "tool"]
    assert await session.assets.aliases() == dict.fromkeys(["final"] * bool(drawn), *drawn[-1:])
    assert len(await session.pending()) == bool(expected.waits_for)
    assert len(await session.deferred()) == (expected.waits_for == "deferred")


@pytest.mark.parametrize("seed", range(4))
async def test_random_conversations_match_their_model_and_every_request_is_valid(seed, tmp_path):
    world = World(seed, tmp_path)
    for _ in range(90):
        await world.step()
    assert await world.store.maintenance.check() == []
    await world.store.aclose()
