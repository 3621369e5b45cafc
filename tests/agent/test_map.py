import asyncio
from decimal import Decimal
from io import BytesIO

import pandas as pd
import pytest
from pydantic import BaseModel

from multimodal_kit import (
    Agent,
    AuthenticationError,
    GenerateResponse,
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
    model.cost = lambda usage: Decimal(0)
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
