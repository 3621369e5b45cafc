"""A process that uses a store: `python -m tests.storage.worker JOB ARGUMENTS_AS_JSON`.

It prints one line for each thing that the store has acknowledged.
"""

import asyncio
import json
import random
import sys
from contextlib import suppress
from itertools import count

from multimodal_kit import Agent, Limits, Media, Message, SessionBusyError, Store
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import picture


def drawing(name):
    """A picture that only this turn could have made."""
    return picture(tuple(random.Random(name).randbytes(3)), (16, 16))


async def draw(name: str) -> Media:
    """Draw a picture."""
    return Media(drawing(name), filename=name)


def answer(request):
    asked = next(m for m in reversed(request.messages) if m.role == "user").text.split()
    if request.messages[-1].role == "user" and asked[0] == "draw":
        return call("draw", name=asked[1])
    return f"done {asked[1]}"


def make_agent():
    model = ScriptedModel(answer, repeat=True)
    model.requests = _Forgetful()
    return Agent(model, tools=[draw])


class _Forgetful(list):
    def append(self, item):
        pass


def say(*words):
    print(*words, flush=True)


async def turns(store, name, sessions, each, at_once=4):
    """One turn in four calls a tool that makes a picture."""
    agent, numbers, chance = make_agent(), iter(range(each)), random.Random(name)

    async def run():
        for number in numbers:
            session = store.session(f"s{chance.randrange(sessions)}", user="alice")
            verb = "draw" if number % 4 == 0 else "say"
            await agent.run(f"{verb} {name}-{number}", session=session)
            say("turn", session.id, f"{name}-{number}")

    await asyncio.gather(*(run() for _ in range(at_once)))


async def until_killed(store, name, sessions):
    agent, chance = make_agent(), random.Random(name)
    for number in count():
        session, turn = (
            store.session(f"s{chance.randrange(sessions)}", user="alice"),
            f"{name}-{number}",
        )
        with suppress(SessionBusyError):  # leases are short here
            await agent.run(f"draw {turn}", session=session)
            say("turn", session.id, turn)
        data = chance.randbytes(chance.choice([100, 700_000]))
        asset = await session.assets.add(Media(data, filename="noise.bin"))
        if chance.random() < 0.8:
            await session.assets.delete(asset.key)
            say("deleted", session.id, asset.key)
        else:
            say("added", session.id, asset.key, asset.digest)


async def once(store, key):
    async def book() -> str:
        """Book a table."""
        say("booked")
        return "ok"

    agent = Agent(ScriptedModel(call("book"), "Booked."), tools=[book])
    reply = await agent.run(
        "Book it", session=store.session("chat", user="alice"), idempotency_key=key
    )
    say("reply", reply.text, reply.trace_id)


async def hold(store):
    """Take a turn, and go on when a line arrives."""
    session = store.session("chat", user="alice")
    async with session.turn():
        asset = await session.assets.add(Media(drawing("held"), this_turn_only=True))
        await session.append(Message.user("first", asset))
        say("holding")
        await asyncio.to_thread(input)
        for write in session.append(Message.assistant("late")), session.assets.add(drawing("late")):
            try:
                await write
                say("written")
            except SessionBusyError:
                say("refused")


async def without_space(store, most):
    """Write until the disk is full. The kernel's cap on a file's size stands in for that."""
    import resource

    from multimodal_kit import StorageError

    session = store.session("chat", user="alice")
    await session.append(Message.user("first"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))
    try:
        await session.assets.add(Media(bytes(2 * most), filename="big.bin"))
    except StorageError:
        say("refused file")
    try:
        for number in count():
            await session.append(Message.user(f"{number} {'x' * 5000}"))
            say("kept", number)
    except StorageError:
        say("refused message")
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    async with session.turn(timeout=5):
        await session.append(Message.user("last"))


async def main(job, options):
    limits = Limits(**options.pop("limits", {}))
    async with Store(**options.pop("store"), limits=limits) as store:
        await globals()[job](store, **options)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
