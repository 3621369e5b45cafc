import asyncio
import gc
import weakref
from decimal import Decimal
from functools import partial
from io import BytesIO

import pandas as pd
import pytest
from pydantic import BaseModel

from multimodal_kit import (
    Agent,
    AuthenticationError,
    GenerateResponse,
    Media,
    Message,
    RateLimitError,
    Store,
    Usage,
)
from multimodal_kit.testing import ScriptedModel
from tests.pictures import numbered, opened


class Label(BaseModel):
    red: int
    model: str = "clashes with a column"


def label(request):
    red = opened(request.media["user_upload_001"]).convert("RGB").getpixel((0, 0))[0]
    usage = Usage(input_tokens=10, output_tokens=1, cost=Decimal("0.01"))
    return GenerateResponse(Message.assistant(f'{{"red": {red}}}'), usage=usage)


def labeller(step=label):
    model = ScriptedModel(step, repeat=True)
    return Agent(model, output_type=Label), model


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(20)]
    for number, path in enumerate(paths):
        path.write_bytes(numbered(number))
    return paths


async def test_each_input_gets_a_row_in_order_and_rows_make_a_data_frame(files, capsys):
    files[3].write_bytes(numbered(3)[:50])
    rows = await labeller()[0].map("Label it", iter(files), progress=True)
    frame = pd.DataFrame(rows)
    assert list(frame["input"]) == [str(path) for path in files]
    assert list(frame["red"].dropna()) == [number for number in range(20) if number != 3]
    assert (rows[4]["output"], rows[4]["model"]) == (Label(red=4), "scripted:model")
    assert rows[3]["error"].startswith("MediaError")
    assert "20input" in capsys.readouterr().err


async def test_a_rate_limit_lowers_concurrency_and_loses_no_row(files):
    running = refused = 0

    async def limited(request):
        nonlocal running, refused
        if running >= 2:
            refused += 1
            return RateLimitError("slow down", retryable=True, retry_after=0.02)
        running += 1
        await asyncio.sleep(0.02)
        running -= 1
        return label(request)

    rows = await labeller(limited)[0].map("Label it", files, concurrency=16)
    assert [row["red"] for row in rows] == list(range(20))
    assert refused < 60


async def test_a_job_stops_at_its_ceiling_and_resumes_with_no_call_repeated(files, tmp_path):
    agent, model = labeller()
    rows = await agent.map("Label it", files, store=Store(tmp_path / "job"), max_cost=0.075)
    assert sum(row["error"] is None for row in rows) == len(model.requests) == 7
    assert "max_cost" in rows[-1]["error"]
    files[0].write_bytes(numbered(99))
    rows = await agent.map("Label it", files, store=Store(tmp_path / "job"))
    assert [row["red"] for row in rows] == [99, *range(1, 20)]
    assert len(model.requests) == 21


async def test_an_error_that_every_input_would_meet_ends_the_job(files):
    agent, model = labeller(AuthenticationError("bad key"))
    with pytest.raises(AuthenticationError):
        await agent.map("Label it", files, concurrency=2)
    assert len(model.requests) <= 3
    with pytest.raises(TypeError, match="Path"):
        await agent.map("Label it", [str(path) for path in files])


async def test_an_input_that_is_not_media_spoils_only_its_own_row(files):
    agent, _ = labeller()
    rows = await agent.map("Label it", [files[0], None, files[2]], concurrency=1)
    assert [row.get("red") for row in rows] == [0, None, 2]
    with pytest.raises(TypeError, match="Path"):
        await agent.map("Label it", [str(path) for path in files])


async def test_an_open_file_in_the_prompt_is_read_once_for_all_inputs(files, tmp_path):
    class Pipe(BytesIO):
        def seekable(self):
            return False

    agent, model = labeller()
    for _ in range(2):
        prompt = ["Compare with", Pipe(numbered(99))]
        rows = await agent.map(prompt, files, store=Store(tmp_path / "job"))
        assert [row.get("red") for row in rows] == [99] * 20
    assert len(model.requests) == 20


async def test_rows_are_kept_when_the_iterator_fails(files):
    def listing():
        yield from files[:3]
        raise OSError("the disk is gone")

    rows = await labeller()[0].map("Label it", listing())
    assert [row["error"] for row in rows] == [None, None, None, "OSError: the disk is gone"]


async def test_the_ceiling_counts_earlier_runs_whatever_the_order_of_the_inputs(files, tmp_path):
    agent, model = labeller()
    store = Store(tmp_path / "job")
    await agent.map("Another task", files[:3], store=store)
    await agent.map("Label it", files[15:], store=store)
    rows = await agent.map("Label it", files, store=store, max_cost=0.075)
    answered = [row["red"] for row in rows if row["error"] is None]
    assert answered[2:] == [15, 16, 17, 18, 19]  # after whichever two new inputs were ready first
    assert len(model.requests) == 3 + 7


async def test_other_instructions_or_deps_are_another_task(files, tmp_path):
    def speaking(run, verb="Answer"):
        return f"{verb} in {run.deps['language']}"

    async def answer(instructions, language):
        deps = {"language": language, "client": object()}
        deps["itself"] = deps
        agent = Agent(model, instructions=instructions, store=store)
        return (await agent.map("Label it", files[:1], deps=deps))[0]["output"]

    model, store = ScriptedModel(lambda r: r.messages[0].text, repeat=True), Store(tmp_path / "job")
    for _ in range(2):
        assert await answer(speaking, "French") == "Answer in French"
        assert await answer(speaking, "Dutch") == "Answer in Dutch"
        assert await answer(partial(speaking, verb="Sing"), "Dutch") == "Sing in Dutch"
        assert await answer(lambda run: "Be brief", "Dutch") == "Be brief"
        assert await answer(lambda run: "Be thorough", "Dutch") == "Be thorough"
    assert len(model.requests) == 5


async def test_references_are_inputs_too(files, tmp_path):
    agent, model = labeller()
    references, store = [Media.reference(path) for path in files[:3]], Store(tmp_path / "job")
    await agent.map("Label it", references, store=store)
    files[0].write_bytes(numbered(99))
    rows = await agent.map("Label it", references, store=store)
    assert [(row["input"], row["red"]) for row in rows] == [
        (str(path), red) for path, red in zip(files, [99, 1, 2], strict=False)
    ]
    assert len(model.requests) == 4


async def test_the_loop_runs_between_inputs_that_fail_at_once():
    order = []

    def listing():
        for number in range(3):
            asyncio.get_running_loop().call_soon(order.append, "other work")
            order.append(number)
            yield []

    await labeller()[0].map("Label it", listing(), concurrency=1)
    assert order == [0, "other work", 1, "other work", 2, "other work"]


async def test_a_finished_input_is_freed_without_the_garbage_collector(files):
    stores, model = weakref.WeakSet(), ScriptedModel("A square.", repeat=True)
    agent = Agent(model, hooks=[lambda event: stores.add(event.run.session.store.backend)])
    gc.disable()
    try:
        await agent.map("Label it", files, concurrency=1)
        model.requests.clear()
        assert not stores
    finally:
        gc.enable()


async def test_instructions_from_a_function_are_compared_by_the_text_that_they_give():
    def answer_in(language):
        return lambda run: f"Answer in {language}."

    model, store = ScriptedModel(lambda r: r.messages[0].text, repeat=True), Store()
    for language in ("French", "German", "German", "French"):
        (row,) = await Agent(model, instructions=answer_in(language)).map(
            "Hi", [["a"]], store=store
        )
        assert language in row["output"]
    assert len(model.requests) == 2


async def test_a_stored_row_that_no_longer_validates_is_asked_about_again():
    allowed = {"cat"}

    class Pet(BaseModel):
        kind: str

        def model_post_init(self, context):
            if self.kind not in allowed:
                raise ValueError("not allowed")

    model = ScriptedModel('{"kind": "cat"}', '{"kind": "dog"}')
    agent = Agent(model, output_type=Pet, store=Store())
    assert (await agent.map("Hi", [["a"]]))[0]["kind"] == "cat"
    allowed = {"dog"}
    for _ in range(2):
        assert (await agent.map("Hi", [["a"]]))[0]["kind"] == "dog"
    assert len(model.requests) == 2


async def test_a_denial_stops_the_job_only_when_input_after_input_meets_it():
    def deny(request):
        if "bad" in request.messages[-1].text:
            raise AuthenticationError("Blocked.", status=403)
        return "ok"

    model = ScriptedModel(deny, repeat=True)
    rows = await Agent(model).map("Label", ([["bad"]] * 10 + [["good"]]) * 6)
    assert sum(not row["error"] for row in rows) == 6
    with pytest.raises(AuthenticationError):
        await Agent(model).map("Label", [["bad"]] * 200)
    assert len(model.requests) < 66 + 60
