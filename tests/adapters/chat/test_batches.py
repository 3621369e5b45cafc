"""`Agent.map(batch=True)`, against stand-ins for the three batch APIs."""

import asyncio
import json
import re
from itertools import count
from uuid import uuid4

import httpx
import pytest
from PIL import Image
from pydantic import BaseModel

from multimodal_kit import (
    Agent,
    ConfigurationError,
    LimitError,
    Media,
    ModelSettings,
    ProviderError,
    Store,
)
from multimodal_kit.adapters import batches
from multimodal_kit.testing import ScriptedModel
from tests.adapters.chat.fakes import FAKES, Chat, Google, Messages, Responses, check_type, client
from tests.adapters.chat.test_provider_tools import gemini

INPUTS = [["one"], ["two", Image.new("RGB", (64, 48))], ["three"]]
THREE = [Responses, Messages, Google]


class Killed(BaseException):
    """Stands for the death of the process."""


class BatchApi:
    """Runs each request of a batch through the fake of its chat API, and gives results in reverse.

    `outcome(body)` may return "expired" or an error's status and message in place of an answer.
    """

    def __init__(self, fake, outcome=lambda body: None, **options):
        options = {"api_key": uuid4().hex, "http_client": client(self.handle), **options}
        self.fake, self.outcome, self.numbers = fake(**options), outcome, count()
        self.adapter, self.kind = self.fake.adapter, fake
        self.batches, self.files, self.sizes = {}, {}, []
        self.is_slow, self.die_at, self.calls = False, None, 0

    def handle(self, request):
        """With `die_at`, the process dies just before that call, or after it for a half."""
        self.calls += 1
        if self.die_at == self.calls:
            raise Killed
        response = self.route(request, request.url.path)
        if self.die_at == self.calls + 0.5:
            raise Killed
        return (
            response if isinstance(response, httpx.Response) else httpx.Response(200, json=response)
        )

    def route(self, request, path):
        id = (re.findall(r"(?:batch|file)_\d+", path) or [None])[0]
        if id and id not in self.batches | self.files:
            return httpx.Response(404, json={})
        if request.method == "DELETE":
            self.batches.pop(id, None), self.files.pop(id, None)
            return {}
        if path.endswith("cancel"):
            self.batches[id]["cancelled"] = True
        if path.endswith(("/content", ":download", "/results")):
            return httpx.Response(200, content=self.files.get(id) or self.lines(id))
        if id:
            return self.state(id)
        if request.method == "GET":
            return {
                "operations" if self.kind is Google else "data": [*map(self.state, self.batches)]
            }
        if request.headers.get("x-goog-upload-command") == "start":
            return httpx.Response(200, headers={"x-goog-upload-url": f"{request.url}?upload_id=1"})
        if path.endswith("/files"):
            self.files[id := f"file_{next(self.numbers)}"] = request.content
            return {"id": id, "file": {"name": f"files/{id}", "uri": "https://files.test"}}
        assert "batch" in path, "only batches may be used"
        return self.state(self.create(json.loads(request.content)))

    def create(self, body):
        from openai.types import BatchCreateParams

        source = body.get("batch", {}).get("inputConfig", {})
        file = body.get("input_file_id") or source.get("fileName", "").removeprefix("files/")
        if "input_file_id" in body:
            check_type(BatchCreateParams, body)
        entries = body.get("requests") or source.get("requests", {}).get("requests")
        entries = entries or [json.loads(x) for x in self.files[file].splitlines() if x[:1] == b"{"]
        requests = {
            e.get("custom_id") or e.get("key") or e["metadata"]["key"]: e.get("body")
            or e.get("params")
            or e["request"]
            for e in entries
        }
        assert all(e.get("url") == body.get("endpoint") for e in entries)
        assert all(re.fullmatch(r"[\w-]{1,64}", id) for id in requests)
        self.sizes.append(len(entries))
        label = body.get("batch", {}).get("displayName")
        self.batches[id := f"batch_{next(self.numbers)}"] = {
            "requests": requests,
            "file": file,
            "label": label,
        }
        return id

    def result(self, id, body, is_cancelled):
        outcome = "cancelled" if is_cancelled else self.outcome(body)
        if not isinstance(outcome, str | tuple):
            beta = {"anthropic-beta": "binding" * ("block_binding" in json.dumps(body))}
            text = json.dumps(body, separators=(",", ":"))
            answer = (
                outcome
                or self.fake.handle(
                    httpx.Request("POST", "https://a.test", content=text, headers=beta)
                ).json()
            )
        status, words = outcome if isinstance(outcome, tuple) else (None, outcome)
        failed = isinstance(outcome, str | tuple)
        if self.kind is Google:
            code = {400: 3, 500: 14}.get(status, 1 if words == "cancelled" else 4)
            content = (
                {"error": {"code": code, "message": words}} if failed else {"response": answer}
            )
            return {"key": id, "metadata": {"key": id}, **content}
        error = {
            "error": {
                "type": "api_error" if status == 500 else "invalid_request_error",
                "message": words,
            }
        }
        if self.kind is Messages:
            ending = (
                {"type": "errored", "error": error}
                if status
                else {"type": str(words).replace("ll", "l")}
            )
            return {
                "custom_id": id,
                "result": ending if failed else {"type": "succeeded", "message": answer},
            }
        if failed and not status:
            return {"custom_id": id, "response": None, "error": {"code": f"batch_{words}"}}
        return {
            "custom_id": id,
            "response": {"status_code": status or 200, "body": error if failed else answer},
        }

    def lines(self, id):
        return "".join(json.dumps(result) + "\n" for result in self.batches[id]["results"]).encode()

    def state(self, id):
        batch = self.batches[id]
        if "results" not in batch and (batch.get("cancelled") or not self.is_slow):
            requests = list(enumerate(batch["requests"].items()))[::-1]
            batch["results"] = [self.result(*r, n and batch.get("cancelled")) for n, r in requests]
            if batch["file"]:
                batch["output"] = f"file_{next(self.numbers)}"
                self.files[batch["output"]] = self.lines(id)
        done = "results" in batch
        output = {"inlinedResponses": {"inlinedResponses": batch.get("results")}}
        output = {"responsesFile": f"files/{batch.get('output')}"} if batch["file"] else output
        return {
            "id": id,
            "name": f"batches/{id}",
            "done": done,
            "status": "completed" if done else "in_progress",
            "processing_status": "ended" if done else "in_progress",
            "input_file_id": batch["file"],
            "output_file_id": batch.get("output"),
            "metadata": {"displayName": batch["label"], "output": output if done else None},
        }

    @property
    def is_clean(self):
        """OpenAI has no way to delete a batch, which holds no content itself."""
        return not self.files and (self.kind in (Chat, Responses) or not self.batches)


@pytest.fixture
async def store(tmp_path):
    async with Store(tmp_path) as opened:
        yield opened


class Place(BaseModel):
    city: str


def weather(city: str) -> str:
    """Get the weather."""
    return "Sunny."


@pytest.mark.parametrize("fake", FAKES)
async def test_a_batch_gives_the_same_rows_at_half_the_price(fake, store):
    direct = await Agent(fake().adapter, output_type=Place).map("Where?", [*INPUTS, 5])
    api = BatchApi(fake)
    for _ in range(2):  # the second run finds every row in the store
        rows = await Agent(api.adapter, output_type=Place).map(
            "Where?", [*INPUTS, 5], store=store, batch=True
        )
        assert [{**row, "cost": row["cost"] * 2} for row in rows] == direct
        assert (api.sizes, api.is_clean, rows[0]["city"]) == ([3], True, "Lima")


@pytest.mark.parametrize("fake", THREE)
async def test_tool_rounds_failures_and_invalid_answers_go_in_later_batches(fake, store):
    seen = []

    def outcome(body):
        (word,) = set(re.findall(r"row-(\w+)", json.dumps(body)))
        seen.append(word)
        is_first = seen.count(word) == 1
        if word == "tool" and is_first:
            api.fake.calls = [("weather", {"city": "Oslo"})]
        if word == "never" or (word == "invalid" and is_first):
            return api.fake.answer("No JSON.", [], cut=False)
        if word == "mended" and "seed" in body:
            return 400, "Unknown parameter: 'seed'."
        if word == "late" and is_first:
            return "expired"
        body.pop("seed", None)
        return {
            "down": (500, "Oops."),
            "bad": (400, "No."),
            "long": (400, "The prompt is too long."),
        }.get(word)

    api, words = (
        BatchApi(fake, outcome, max_retries=1),
        ["fine", "tool", "invalid", "late", "mended", "never", "down", "bad", "long"],
    )
    settings = ModelSettings(provider_options={api.adapter.preset.name: {"seed": 1}})
    agent = Agent(
        api.adapter, tools=[weather], output_type=Place, output_retries=1, settings=settings
    )
    rows = await agent.map("Where?", [[f"row-{word}"] for word in words], store=store, batch=True)
    assert [row["error"] and row["error"].partition(":")[0] for row in rows] == [
        *[None] * 5,
        "OutputError",
        "ProviderError",
        "ProviderError",
        "ProviderOverflowError",
    ]
    assert [seen.count(word) for word in words] == [1, 2, 2, 2, 2, 2, 2, 1, 4]
    assert [row["input_tokens"] for row in rows[:6]] == [1000, 2000, 2000, 1000, 1000, 2000]
    assert api.is_clean
    api.outcome = lambda body: body.pop("seed", None) and None
    rows = await agent.map("Where?", [["row-fine"], ["row-down"]], store=store, batch=True)
    assert ([row["error"] for row in rows], api.sizes[-1]) == ([None, None], 1)


async def test_an_answer_that_is_paused_or_malformed_goes_on_in_the_next_batch(store):
    answers = [
        gemini(finish="MALFORMED_FUNCTION_CALL"),
        gemini({"text": "One, "}, finish="CONTINUATION", continuationToken="dG9r"),
        gemini({"text": "two."}),
    ]
    api = BatchApi(Google, lambda body: answers.pop(0), max_retries=1)
    (row,) = await Agent(api.adapter).map("Count.", INPUTS[:1], store=store, batch=True)
    assert (row["output"], row["output_tokens"], api.sizes, api.is_clean) == (
        "One, two.",
        15,
        [1] * 3,
        True,
    )


@pytest.mark.parametrize("fake", THREE)
async def test_a_kill_at_any_call_never_submits_twice(fake, tmp_path):
    unknown = 0
    for moment in (n / 2 for n in count(2)):
        api = BatchApi(fake)
        api.die_at = moment

        async def run(batch=True, api=api, moment=moment):
            async with Store(tmp_path / str(moment)) as store:
                return await Agent(api.adapter).map("Hi", INPUTS[::2], store=store, batch=batch)

        try:
            await run()
            break
        except Killed:
            api.die_at = None
        try:
            rows = await run()
        except ProviderError as error:
            unknown += "cannot be known" in str(error)
            submitted = len(api.sizes)
            await run("cancel")
            assert submitted == len(api.sizes) <= 1
            continue
        assert ([row["output"] for row in rows], api.sizes) == (["Hello there."] * 2, [2]), moment
        assert api.is_clean or moment == 1.5, moment  # an upload that was never heard of expires
    assert (moment > 3, unknown) == (True, 2 if fake is Messages else 0)


@pytest.mark.parametrize("fake", THREE)
async def test_a_job_outlives_its_task_and_can_be_cancelled(fake, store):
    api = BatchApi(fake)
    api.is_slow, agent = True, Agent(api.adapter)
    task = asyncio.create_task(agent.map("Hi", INPUTS, store=store, batch=True, concurrency=1))
    while api.calls < 4:
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    assert not any(batch.get("cancelled") for batch in api.batches.values())
    rows = await agent.map("Hi", INPUTS, store=store, batch="cancel")
    assert (rows[0]["output"], api.sizes, api.is_clean) == ("Hello there.", [3], True)
    assert all("cancel" in row["error"] for row in rows[1:])
    api.is_slow = False
    rows = await agent.map("Hi", INPUTS, store=store, batch=True)
    assert ([row["error"] for row in rows], api.sizes) == ([None] * 3, [3, 2])


@pytest.mark.parametrize("fake", THREE)
async def test_a_job_is_split_at_the_providers_limits(fake, store, monkeypatch):
    api = BatchApi(fake)
    kind = type(batches.batches_of(api.adapter))
    monkeypatch.setattr(kind, "max_requests", 3)
    monkeypatch.setattr(kind, "max_bytes", 10_000)
    monkeypatch.setattr(batches.GeminiBatches, "max_inline_bytes", 2000)
    inputs = [[str(n) * size] for n, size in enumerate([1, 1, 1, 1, 6000, 6000, 20_000])]
    rows = await Agent(api.adapter).map("Hi", inputs, store=store, batch=True, concurrency=1)
    assert (api.sizes, api.is_clean) == ([3, 2, 1], True)
    assert [bool(row["error"]) for row in rows] == [False] * 6 + [True]


async def test_answers_for_inputs_that_a_run_leaves_out_are_kept_for_the_next(store):
    api = BatchApi(Messages)
    api.die_at, agent = 2, Agent(api.adapter)
    with pytest.raises(Killed):
        await agent.map("Hi", INPUTS, store=store, batch=True)
    await agent.map("Hi", INPUTS[:1], store=store, batch=True)
    assert not api.is_clean
    rows = await agent.map("Hi", INPUTS, store=store, batch=True)
    assert ([row["error"] for row in rows], api.sizes, api.is_clean) == ([None] * 3, [3], True)


async def test_instructions_that_tell_the_time_do_not_submit_an_input_again(store):
    api, clock = BatchApi(Messages), count()
    api.die_at = 20  # in place of a job that never ends
    agent = Agent(api.adapter, instructions=lambda run: f"It is {next(clock)}.")
    rows = await agent.map("Hi", INPUTS, store=store, batch=True)
    assert ([row["error"] for row in rows], api.sizes, api.is_clean) == ([None] * 3, [3], True)


@pytest.mark.parametrize("change", ["rewritten", "removed", "erased"])
async def test_an_input_that_changes_during_the_wait_keeps_its_answer(store, tmp_path, change):
    api, path, sessions = BatchApi(Messages), tmp_path / "note.txt", []
    path.write_text("One.")
    api.is_slow = True
    agent = Agent(api.adapter, instructions=lambda run: sessions.append(run.session) or "Read.")
    task = asyncio.create_task(agent.map("Hi", [path], store=store, batch=True))
    while api.calls < 2:
        await asyncio.sleep(0.01)
    if change == "rewritten":
        path.write_text("Two.")
    elif change == "removed":
        path.unlink()
    else:  # as when it expires
        await sessions[0].assets.delete("user_upload_001")
    api.is_slow = False
    (row,) = await task
    assert (row["output"], api.sizes, api.is_clean) == ("Hello there.", [1], True)


async def test_media_for_one_turn_is_not_left_in_a_batch(store):
    api, secret = BatchApi(Messages), Media(Image.new("RGB", (8, 8)), this_turn_only=True)
    api.die_at = 20
    rows = await Agent(api.adapter).map("Hi", [secret, ["two"]], store=store, batch=True)
    assert "this_turn_only" in rows[0]["error"]
    assert (rows[1]["error"], api.sizes) == (None, [1])


async def test_a_plain_run_does_not_pay_again_for_what_waits_in_a_batch(store):
    api = BatchApi(Messages)
    api.die_at, agent = 2, Agent(api.adapter)
    with pytest.raises(Killed):
        await agent.map("Hi", INPUTS, store=store, batch=True)
    with pytest.raises(ConfigurationError, match="paid for twice"):
        await agent.map("Hi", INPUTS, store=store)
    rows = await agent.map("Hi", INPUTS, store=store, batch=True)
    assert [row["output"] for row in await agent.map("Hi", INPUTS, store=store)] == [
        "Hello there."
    ] * 3
    assert ([row["error"] for row in rows], api.sizes) == ([None] * 3, [3])


async def test_what_cannot_work_is_refused_before_anything_is_submitted(store):
    api = BatchApi(Messages)
    for lasting in (None, Store()):
        with pytest.raises(ConfigurationError, match="lasting store"):
            await Agent(api.adapter).map("Hi", INPUTS, store=lasting, batch=True)
    with pytest.raises(ConfigurationError, match="no batch API"):
        await Agent(ScriptedModel()).map("Hi", INPUTS, store=store, batch=True)
    with pytest.raises(LimitError, match="would cost about"):
        await Agent(api.adapter).map("Hi", INPUTS, store=store, batch=True, max_cost=0.001)
    unpriced = BatchApi(Messages, base_url="https://proxy.test")
    with pytest.raises(ConfigurationError, match="price"):
        await Agent(unpriced.adapter).map("Hi", INPUTS, store=store, batch=True, max_cost=1)
    assert api.calls == unpriced.calls == 0
    rows = await Agent(api.adapter).map("Hi", INPUTS, store=store, batch=True, max_cost=1)
    assert [row["error"] for row in rows] == [None] * 3


@pytest.mark.parametrize(
    ("name", "fake"), [("openai-responses", Responses), ("anthropic", Messages), ("gemini", Google)]
)
async def test_recorded_batches_give_their_results(shared, store, name, fake):
    folder = shared / "recorded-more"
    (case,) = [
        c for c in json.loads((folder / "index.json").read_bytes()) if c["id"] == f"batches/{name}"
    ]
    last = {
        (e["method"], e["path"]): (folder / e["response_file"]).read_text("utf-8")
        for e in case["exchanges"]
    }
    ids = []

    def handle(request):
        ids.extend(re.findall(r'"(?:custom_id|key)":"([\w-]+)"', request.content.decode()))
        text = "{}" if request.method == "DELETE" else last[request.method, request.url.path]
        field = "key" if fake is Google else "custom_id"
        ours = re.sub(r'"custom_id": ?"(\d)"', lambda it: f'"{field}": "{ids[int(it[1])]}"', text)
        return httpx.Response(200, text=ours)

    adapter = fake(case["model"], http_client=client(handle)).adapter
    rows = await Agent(adapter).map("Hi", INPUTS[::2], store=store, batch=True, concurrency=1)
    assert [row["output"] for row in rows] == [each["text"] for each in case["expect"]["results"]]
    assert all(row["cost"] > 0 for row in rows)


@pytest.mark.parametrize("fake", [Responses, Messages])
async def test_a_result_that_cannot_be_read_fails_only_its_row(fake, store):
    api = BatchApi(fake)
    lines = api.lines
    api.lines = lambda id: lines(id).replace(b"Hello there.", rb"\ud800", 1)
    rows = await Agent(api.adapter).map("Hi", [["a"], ["b"]], store=store, batch=True)
    assert {row["output"] for row in rows} == {"Hello there.", None}
    assert sum("unexpected shape" in str(row["error"]) for row in rows) == 1
    assert (api.sizes, api.is_clean) == ([2], True)
