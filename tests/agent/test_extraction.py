"""Places in documents, and typed output as it streams."""

import json

import pytest
from pydantic import BaseModel, field_validator

from multimodal_kit import (
    Agent,
    Box,
    DocumentAsset,
    OutputError,
    OutputRejected,
    PartialOutput,
    Point,
    TextDelta,
)
from multimodal_kit.testing import ScriptedModel
from tests.media import fixtures as make
from tests.pictures import picture

PHOTO, REPORT = "user_upload_001", "user_upload_002"
BOX = {"left": 10, "top": 10, "right": 40, "bottom": 30}


async def extracted(session, output_type, answer, *media):
    agent = Agent(ScriptedModel(json.dumps(answer)), output_type=output_type, output_retries=0)
    return (await agent.run("Where?", *media, session=session)).output


@pytest.fixture
async def with_photo(session):
    await Agent(ScriptedModel("ok")).run("Unrelated", picture(), session=session)
    return session


async def test_a_place_names_a_page_and_never_an_unrelated_image(with_photo):
    box = await extracted(with_photo, Box, {**BOX, "page": 2}, make.pdf(["a", "b"]))
    assert (box.image, box.page, box.bounds) == (REPORT, 2, (10, 10, 40, 30))
    point = await extracted(with_photo, Point, {"x": 900, "y": 5, "page": 1})
    assert (point.image, point.page, point.x) == (REPORT, 1, 900)
    box = await extracted(with_photo, Box, {**BOX, "image": PHOTO, "page": 1})
    assert (box.image, box.page) == (PHOTO, None)

    class Found(BaseModel):
        file: DocumentAsset
        total: Box

    found = await extracted(with_photo, Found, {"file": REPORT, "total": {**BOX, "page": 2}})
    assert found.total.image == REPORT
    with pytest.raises(OutputError, match="Set `image`"):
        await extracted(with_photo, Box, BOX)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (BOX, "Set `page`"),
        ({**BOX, "page": 3}, "from 1 to 2"),
        ({**BOX, "page": 1, "right": 1400}, "from 0 to 1000"),
        ({**BOX, "page": 2, "image": PHOTO}, "no pages"),
    ],
)
async def test_a_doubtful_place_is_asked_for_again(with_photo, place, words):
    with pytest.raises(OutputError, match=words):
        await extracted(with_photo, Box, place, make.pdf(["a", "b"]))


class Order(BaseModel):
    note: str
    items: list[str]

    @field_validator("items")
    @classmethod
    def in_stock(cls, items, info):
        if missing := set(items) - info.context["deps"]:
            raise ValueError(f"no {missing.pop()}")
        return items


async def test_typed_output_streams_and_a_failed_attempt_is_kept_apart(session):
    good = '{"note": "by noon please", "items": ["tea", "jam"]}'
    model = ScriptedModel('{"note": "soon", "items": ["gin"]}', f"```json\n{good}\n```")
    stream = Agent(model, output_type=Order).stream("Order", session=session, deps={"tea", "jam"})
    events = [event async for event in stream]
    (rejected,) = [event for event in events if isinstance(event, OutputRejected)]
    assert (rejected.attempt, "no gin" in rejected.reason) == (1, True)
    later = [e for e in events[events.index(rejected) :] if isinstance(e, PartialOutput)]
    assert {event.attempt for event in later} == {2}
    assert {"note": "by noon"} in [event.output for event in later]
    assert later[-1].output == json.loads(good) == stream.reply.output.model_dump()
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == stream.reply.text
    assert [m.text for m in await session.messages() if m.role == "user"] == ["Order"]
    assert not (await session.search("again")).hits


async def test_a_long_list_streams_unwrapped_in_few_events():
    words = [f"word{number}" for number in range(5000)]
    agent = Agent(ScriptedModel(json.dumps({"value": words})), output_type=list[str])
    partial = [e.output async for e in agent.stream("List") if isinstance(e, PartialOutput)]
    assert (partial[-1], len(partial) < 400) == (words, True)
