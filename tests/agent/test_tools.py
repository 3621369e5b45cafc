import asyncio
import sqlite3
import subprocess
import sys
from collections import deque
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydantic import AfterValidator, BaseModel

from multimodal_kit import (
    Agent,
    AudioAsset,
    Box,
    ConfigurationError,
    ImageAsset,
    LimitError,
    Media,
    ModelSettings,
    OutputError,
    Point,
    RunContext,
    Session,
    ToolCallPart,
    tool,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.pictures import last_result, numbered, picture


async def result_of(function, *media, session=None, deps=None, agent=None, **arguments):
    """What the model is told after it calls the function once."""
    made = tool(function, name="it") if not hasattr(function, "spec") else function
    model = ScriptedModel(call(made.name, **arguments), "done")
    await Agent(model, tools=[made], **agent or {}).run("Go", *media, session=session, deps=deps)
    return last_result(model.requests[-1])


@pytest.mark.parametrize(
    "doc",
    [
        "Tint it.\n\nArgs:\n    image: The one to\n        change.\n    title (str): A name.\n",
        "Tint it.\n\n:param image: The one to\n    change.\n:param str title: A name.\n",
        "Tint it.\n\nParameters\n----------\n"
        "image : ImageAsset\n    The one to change.\ntitle\n    A name.\n",
    ],
)
def test_the_schema_comes_from_the_signature_and_docstring(doc):
    def tint(
        image: ImageAsset, run: RunContext[int], title: str, mode: Literal["a", "b"] = "a"
    ): ...

    tint.__doc__ = doc
    spec = tool(tint).spec
    assert spec.description == "Tint it."
    assert spec.parameters["required"] == ["image", "title"]
    assert spec.parameters["properties"] == {
        "image": {"type": "string", "description": "The one to change. (image key)"},
        "title": {"type": "string", "description": "A name."},
        "mode": {"type": "string", "enum": ["a", "b"], "default": "a"},
    }


def test_a_function_that_cannot_be_a_tool_is_refused_at_once():
    def spread(*values: int): ...

    def odd(lock: asyncio.Lock): ...

    def method(self): ...

    for function in spread, odd, method, lambda: 1:
        with pytest.raises(ConfigurationError):
            tool(function)
    with pytest.raises(ConfigurationError, match="output_type"):
        Agent(ScriptedModel(), output_type=asyncio.Lock)


def test_any_callable_is_described_by_its_own_words_and_parameters():
    def bare(count: "int", client: "NotImported") -> "NotImported": ...  # noqa: F821

    class Counter:
        """Count."""

        def __call__(self, count: int): ...

    class Order(BaseModel):
        count: int

    specs = [tool(each).spec for each in (partial(bare, client=None), Counter(), Order)]
    assert [spec.description for spec in specs] == ["", "Count.", ""]
    assert all(spec.parameters["properties"] == {"count": {"type": "integer"}} for spec in specs)


class Layer(BaseModel):
    image: ImageAsset
    at: Point


async def test_assets_arrive_inside_lists_optionals_and_models_and_become_parents(session):
    async def compose(
        layers: list[Layer], mask: ImageAsset | None = None, more: list[ImageAsset] = ()
    ):
        assert await layers[0].image.read() == numbered(1)
        assert (mask.key, more) == ("user_upload_002", ())
        return Media(picture())

    layers = [{"image": "user_upload_001", "at": {"x": 1, "y": 2}}]
    result = await result_of(
        compose, numbered(1), numbered(2), session=session, layers=layers, mask="user_upload_002"
    )
    assert not result.is_error, result.text
    assert (await session.assets.get("gen_v1_it")).parents == ("user_upload_001", "user_upload_002")


async def test_places_are_mapped_to_the_pixels_of_their_own_image():
    got = []

    def compose(layers: list[Layer]):
        got.extend((layer.at.x, layer.at.y) for layer in layers)

    def crop(image: ImageAsset, box: Box):
        got.append(box.bounds)

    big, small = picture(size=(4000, 3000)), picture(size=(800, 600))
    layers = [{"image": f"user_upload_00{n}", "at": {"x": 619, "y": 464}} for n in (1, 2)]
    await result_of(compose, big, small, layers=layers)
    await result_of(
        crop,
        big,
        image="user_upload_001",
        box={"left": 0, "top": 464, "right": 1240, "bottom": 928},
    )
    assert got == [(2000, 1500), (619, 464), (0, 1500, 4000, 3000)]


async def test_a_place_that_is_outside_or_ambiguous_goes_back_to_the_model():
    def click(at: Point): ...

    assert "within 64x48" in (await result_of(click, picture(), at={"x": 500, "y": 1})).text
    assert (
        "Set `image`"
        in (await result_of(click, picture(), picture(size=(9, 9)), at={"x": 1, "y": 1})).text
    )


async def test_media_anywhere_in_a_result_is_stored(session):
    class Report(BaseModel):
        chart: Media
        rows: int

    def report():
        return {
            "report": Report(chart=Media(numbered(1), key="chart"), rows=2),
            "raw": [Image.new("L", (4, 4))],
        }

    result = await result_of(report, session=session)
    assert result.content[0].text == '{"report":{"chart":"chart","rows":2},"raw":["gen_v1_it"]}'
    assert [asset.key for asset in await session.assets.list()] == ["chart", "gen_v1_it"]


async def test_a_bad_key_goes_back_with_the_nearest_ones():
    def look(image: ImageAsset): ...

    def hear(audio: AudioAsset): ...

    missed = await result_of(look, picture(), image="user_upload_01")
    assert missed.is_error
    assert "Nearest keys: user_upload_001" in missed.text
    assert (
        "kind image, not audio" in (await result_of(hear, picture(), audio="user_upload_001")).text
    )


async def test_bad_arguments_and_errors_go_back_to_the_model_without_secrets():
    def add(a: int):
        raise OSError("GET https://me:pw@host/f?X-Amz-Signature=abc failed")

    assert "a: Input should be a valid integer" in (await result_of(add, a="x")).text
    assert "b: Extra inputs" in (await result_of(add, a=1, b=2)).text
    assert (await result_of(add, a=1)).text == "OSError: GET https://host/f?[redacted] failed"
    model = ScriptedModel([call("nope"), ToolCallPart(id="1", name="add", malformed="{")], "done")
    await Agent(model, tools=[add]).run("Go")
    assert [m.tool_results[0].is_error for m in model.requests[1].messages[2:]] == [True, True]


async def test_a_tool_can_ask_for_the_user_the_session_and_deps(session):
    def who(run: RunContext[str], current: Session, greeting: str):
        run.charge(0.25)
        return f"{greeting} {run.user} {current.id} {run.deps}"

    assert (
        await result_of(partial(who, greeting="hi"), session=session, deps="db")
    ).text == "hi alice chat db"
    assert (await session.usage()).cost == 0.25


async def test_a_sync_tool_can_read_its_asset():
    def size(image: ImageAsset):
        return [image.to_pil_sync().size, len(image.read_sync())]

    assert (
        await result_of(size, picture(), image="user_upload_001")
    ).text == f"[[64,48],{len(picture())}]"


async def test_calls_run_together_and_their_keys_follow_call_order():
    second_done = asyncio.Event()

    async def draw(number: int) -> Media:
        await (second_done.wait() if number == 1 else asyncio.sleep(0))
        second_done.set()
        return Media(numbered(number))

    reply = await Agent(
        ScriptedModel([call("draw", number=1), call("draw", number=2)], "ok"), tools=[draw]
    ).run("Go")
    assert [(a.key, await a.read()) for a in reply.assets] == [
        ("gen_v1_draw", numbered(1)),
        ("gen_v2_draw", numbered(2)),
    ]


async def test_a_sequential_tool_runs_alone():
    log = []

    async def step(name: str):
        log.append(name)
        await asyncio.sleep(0)
        log.append(name)

    calls = [
        call("step", name="a"),
        call("step", name="b"),
        call("alone", name="c"),
        call("step", name="d"),
    ]
    await Agent(
        ScriptedModel(calls, "ok"), tools=[step, tool(step, name="alone", sequential=True)]
    ).run("Go")
    assert "".join(log) == "ababccdd"


async def test_timeouts_and_output_limits_are_tool_errors():
    async def hang():
        await asyncio.Event().wait()

    assert "timed out" in (await result_of(tool(hang, timeout=0.01))).text
    assert (
        "max_tool_output" in (await result_of(lambda: "x" * 11, agent={"max_tool_output": 10})).text
    )


async def test_paid_calls_and_rounds_are_capped(session):
    ran = []
    paid = tool(lambda: ran.append(1), name="draw", paid=True)
    agent = Agent(
        ScriptedModel(call("draw"), repeat=True), tools=[paid], max_generations=2, max_rounds=4
    )
    with pytest.raises(LimitError, match="max_rounds") as raised:
        await agent.run("Go", session=session)
    assert len(ran) == 2
    assert raised.value.usage == await session.usage()


async def test_a_forced_tool_choice_holds_for_the_first_round_only():
    model = ScriptedModel(call("now"), "noon")
    await Agent(
        model, tools=[tool(lambda: 12, name="now")], settings=ModelSettings(tool_choice="required")
    ).run("Time?")
    assert [request.settings.tool_choice for request in model.requests] == ["required", None]


class Found(BaseModel):
    image: ImageAsset
    where: Box


async def test_an_output_is_validated_with_assets_and_places_and_asked_for_again():
    good = '```json\n{"image": "user_upload_001", "where": [0, 0, 619, 464]}\n```'
    model = ScriptedModel('{"image": "nothing", "where": [0, 0, 1, 1]}', good)
    reply = await Agent(model, output_type=Found).run("Find it", picture(size=(4000, 3000)))
    assert (reply.output.image.width, reply.output.where.bounds) == (4000, (0, 0, 2000, 1500))
    assert "Nearest keys" in model.requests[1].messages[-1].text
    assert list(model.requests[1].media) == ["user_upload_001"]


async def test_an_output_need_not_be_an_object_and_retries_are_bounded():
    assert (
        await Agent(ScriptedModel('{"value": [1, 2]}'), output_type=list[int]).run("Go")
    ).output == [1, 2]
    with pytest.raises(OutputError, match="3 tries"):
        await Agent(ScriptedModel("no", repeat=True), output_type=Found).run("Go")


def database_rows():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        yield from database.execute("select 1 as id")


async def pictures():
    yield {"made": picture()}


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (lambda: pd.DataFrame({"n": range(100)}), r"50,50"),
        (lambda: np.arange(2000), ",1000,"),
        (lambda: {"score": np.float32(0.5), "stderr": b""}, '{"score":0.5,"stderr":""}'),
        (database_rows, '[{"id":1}]'),
        (pictures, '[{"made":"gen_v1_it"}]'),
        (lambda: deque([{1: picture()}.values()]), '[["gen_v1_it"]]'),
        (lambda: Path("no such file"), "The tool ran, but"),
    ],
)
async def test_tables_arrays_and_generators_reach_the_model_whole(function, told):
    assert told in (await result_of(function)).text


async def test_a_tool_that_exits_or_is_cancelled_from_within_is_an_error_for_the_model():
    async def waits():
        (future := asyncio.Future()).cancel()
        await future

    def checks(size: Annotated[str, AfterValidator(lambda size: {"S": 1}[size])]): ...

    assert "SystemExit(2)" in (await result_of(lambda: sys.exit(2))).text
    assert "CancelledError" in (await result_of(waits)).text
    assert "KeyError('XL')" in (await result_of(checks, size="XL")).text


async def test_a_sync_tool_sees_the_callers_context_and_may_raise_anything():
    tenant = ContextVar("tenant")
    tenant.set("acme")
    assert (await result_of(lambda: tenant.get())).text == "acme"
    assert "StopIteration" in (await result_of(lambda: next(iter(())))).text


def test_sync_tools_that_never_return_hold_up_neither_other_tools_nor_the_exit():
    script = """
import threading
from multimodal_kit import Agent, tool
from multimodal_kit.testing import ScriptedModel, call

hang = tool(lambda: threading.Event().wait(), name="hang", timeout=0.01)
model = ScriptedModel(*[call("hang")] * 50, call("work"), "Done.")
agent = Agent(model, tools=[hang, tool(lambda: print("worked"), name="work")], max_rounds=60)
print(agent.run_sync("Go").text)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (ran.stdout.split(), ran.stderr) == (["worked", "Done."], "")


@pytest.mark.parametrize("place", [[0.1, 0.1, 0.6, 0.6], [0, 0, 1, 1], {"x": 0.5, "y": 0.5}])
async def test_a_place_in_fractions_is_asked_for_again(place):
    def mark(image: ImageAsset, place: Box | Point): ...

    told = await result_of(mark, picture(), image="user_upload_001", place=place)
    assert "not fractions" in told.text


async def test_a_bare_list_may_hold_a_code_block():
    reply = await Agent(ScriptedModel('["```ls```"]'), output_type=list[str]).run("Go")
    assert reply.output == ["```ls```"]
