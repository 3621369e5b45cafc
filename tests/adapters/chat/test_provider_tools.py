"""Search, code and citations, with real exchanges from ../shared/recorded-more."""

import base64
import hashlib
import io
import json
import random
import re
import zipfile
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import permutations
from uuid import uuid4

import httpx
import pytest
from openpyxl import Workbook
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from multimodal_kit import (
    Agent,
    CodeExecution,
    ConfigurationError,
    DocumentPart,
    GenerateRequest,
    Media,
    Message,
    ModelSettings,
    Store,
    UnsupportedMediaError,
    WebSearch,
    adapters,
)
from multimodal_kit.messages import View
from multimodal_kit.testing import ScriptedModel
from tests.adapters.chat.fakes import FAKES, Chat, Google, Messages, Responses, client, sse

BY_API = {"openai-responses": Responses, "anthropic": Messages, "gemini": Google}
BOTH = [WebSearch(), CodeExecution()]
CSV = b"name,value\na,40\nb,60\n"
PARQUET = b"PAR1" + bytes(range(256)) + b"PAR1"


class Provider:
    """Checks each request as its fake does, and answers with the next of `answers`, cut at random.

    An answer is JSON, or the bytes of a recording. When they run out, the fake answers.
    """

    def __init__(self, fake, *answers, model=None, seed=0, made=None, **options):
        self.answers, self.random, self.made = list(answers), random.Random(seed), made or {}
        self.fetched, self.deleted = [], []
        options = {"api_key": uuid4().hex, "http_client": client(self.handle), **options}
        self.fake = fake(model, **options)
        self.adapter, self.bodies = self.fake.adapter, self.fake.bodies

    def handle(self, request):
        if found := re.search(r"/files/(c?file_\w+)(/content)?$", request.url.path):
            return self.made_file(request, *found.groups())
        if "/files" in request.url.path or not self.answers:
            return self.fake.handle(request)
        self.bodies.append(json.loads(request.content))
        self.fake.requests.append(request)
        self.fake.check(self.bodies[-1])
        answer = self.answers.pop(0)
        if isinstance(answer, httpx.Response):
            return answer
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        cuts = sorted(self.random.sample(range(len(data)), min(len(data) // 3, 300)))

        async def chunks():
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                yield data[start:end]

        return httpx.Response(200, content=chunks())

    def made_file(self, request, id, content):
        if request.method == "DELETE":
            self.deleted.append(id)
        elif content:
            self.fetched.append(id)
            Image.new("RGB", (len(self.fetched), 8)).save(picture := io.BytesIO(), "PNG")
            data = self.made.get(id, picture.getvalue())
            return data if isinstance(data, httpx.Response) else httpx.Response(200, content=data)
        return httpx.Response(200, json={"id": id, "filename": f"{id}.png"})


@pytest.fixture(scope="module")
def cases(shared):
    folder = shared / "recorded-more"
    listed = json.loads((folder / "index.json").read_text(encoding="utf-8"))
    for case in listed:
        for exchange in case["exchanges"]:
            exchange["body"] = (folder / exchange["response_file"]).read_bytes()
    return {case["id"]: case for case in listed if case["group"] == "provider-tools"}


def replaying(case, **options):
    numbers = [n for turn in case["expect"]["turns"] for n in turn["exchanges"]]
    bodies = [case["exchanges"][n]["body"] for n in numbers]
    return Provider(BY_API[case["api"]], *bodies, model=case["model"], **options)


async def streamed(agent, *prompt, **options):
    async with agent.stream(*prompt, **options) as stream:
        events = [event async for event in stream]
    return events[-1].reply, events


def of(events, kind):
    return [event for event in events if event.type == kind]


def pdf(pages):
    canvas = Canvas(file := io.BytesIO())
    for number in range(1, pages + 1):
        canvas.drawString(72, 720, f"This is page {number} of the report.")
        canvas.showPage()
    canvas.save()
    return Media(file.getvalue(), filename="report.pdf")


def spreadsheet(**options):
    book = Workbook()
    book.active.append(["sales", 42])
    book.save(file := io.BytesIO())
    return Media(file.getvalue(), filename="Private name.xlsx", **options)


@pytest.mark.parametrize("seed", [None, 1, 2])
async def test_every_recorded_exchange_gives_what_it_should(cases, seed):
    for name, case in cases.items():
        provider, session = replaying(case, seed=seed), Store().session("s", user="u")
        agent = Agent(provider.adapter, tools=BOTH)
        media = [pdf(1)] if "document_citations" in case["features"] else []
        for expected in case["expect"]["turns"]:
            provider.fetched.clear()
            if seed is None:
                reply, events = await agent.run("Go on.", *media, session=session), None
            else:
                reply, events = await streamed(agent, "Go on.", *media, session=session)
            links = r"sandbox:/mnt/data/[\w.]+|asset:\w+"
            assert re.sub(links, "", reply.text) == re.sub(links, "", expected["text"]), name
            assert ("sandbox:" in reply.text, reply.finish_reason) == (False, "stop"), name
            assert [(c.url, reply.text[c.start : c.end]) for c in reply.citations] == [
                (c.get("url"), c["span"]) for c in expected["citations"]
            ], name
            assert (await session.messages())[-1].citations == list(reply.citations), name
            assert set(provider.fetched) == {file["file_id"] for file in expected["files"]}, name
            inline = {picture["sha256"] for picture in expected["inline_media"]}
            assert inline <= {asset.digest for asset in reply.assets}, name
            assert len(reply.assets) == len(inline) + expected["file_count"], name
            assert not [d for d in reply.degradations if "left out" in d.reason], name
            if events:
                assert "".join(e.text for e in of(events, "text_delta")) == reply.text, name
                assert [e.citation for e in of(events, "cited")] == list(reply.citations), name
                started, ended = (of(events, f"provider_tool_{x}") for x in ("started", "finished"))
                assert sorted(e.id for e in started) == sorted(e.id for e in ended), name
                assert bool(ended) == bool(expected["provider_tools"]), name
        assert not provider.answers, name
        assert "base64" not in "".join(m.model_dump_json() for m in await session.messages())
    assert len(cases) == 21


async def test_a_providers_blocks_return_to_it_unchanged(cases):
    def steps(blocks):
        return [b for b in blocks if re.search(r"search|execut", str(b.get("type", list(b))))]

    for name, sent, given in [
        (
            "anthropic/web-search-replay",
            lambda b: b["messages"][1]["content"],
            lambda a: a["content"],
        ),
        ("openai-responses/web-search-replay", lambda b: b["input"], lambda a: a["output"]),
        (
            "gemini/code-replay",
            lambda b: b["contents"][1]["parts"],
            lambda a: a["candidates"][0]["content"]["parts"],
        ),
    ]:
        provider, session = replaying(cases[name]), Store().session("s", user="u")
        for _ in range(2):
            await Agent(provider.adapter, tools=BOTH).run("Go on.", session=session)
        blocks, again = (
            given(json.loads(cases[name]["exchanges"][0]["body"])),
            sent(provider.bodies[1]),
        )
        assert steps(again) == steps(blocks) != []
        assert [b["citations"] for b in again if "citations" in b] == [
            b["citations"] for b in blocks if b.get("citations")
        ]


@pytest.mark.parametrize("first", ["anthropic", "openai-responses", "gemini"])
async def test_a_session_with_a_search_a_citation_and_a_file_moves_between_all_apis(cases, first):
    makers = {
        "anthropic": ["anthropic/web-search-stream", "anthropic/code-files"],
        "openai-responses": [
            "openai-responses/web-search-stream",
            "openai-responses/code-plot-stream",
        ],
        "gemini": ["gemini/web-search", "gemini/code-stream", "openai-responses/code-file"],
    }
    session = Store().session("s", user="u")
    for name in makers[first]:
        await Agent(replaying(cases[name]).adapter, tools=BOTH).run("Look.", session=session)
    assert await session.assets.list()
    for fake in (one for order in list(permutations(FAKES))[::12] for one in order):
        provider = Provider(fake, model="gpt-5.4" if fake in (Chat, Responses) else None)
        agent = Agent(provider.adapter, tools=[] if fake is Chat else BOTH)
        assert (await agent.run("And now?", session=session)).text == "Hello there."
        sent = json.dumps(provider.bodies[-1])
        assert ("<web_search_input>" in sent, "<code_execution_output>" in sent) == (True, True)
        assert "encrypted_index" not in sent
    await Agent(other := ScriptedModel("Fine.")).run("And you?", session=session)
    parts = [part for message in other.requests[0].messages for part in message.parts]
    assert "provider_tool" not in {part.type for part in parts}


async def test_a_pause_goes_on_by_itself_with_one_message_cost_and_spans(cases):
    provider, store = replaying(case := cases["anthropic/pause-turn"]), Store()
    session = store.session("s", user="u")
    reply = await Agent(provider.adapter, tools=[WebSearch()]).run("Search.", session=session)
    paused = json.loads(case["exchanges"][0]["body"])["content"]
    sent = provider.bodies[1]["messages"][-1]
    assert sent["content"] == [{k: v for k, v in b.items() if v is not None} for b in paused]
    assert (len(await session.messages()), reply.usage.web_searches) == (2, 15)
    assert reply.usage.input_tokens == 401_468 + 494_549
    tokens = Decimal(896_017 * 6 + 2037 * Decimal("22.5")) / 10**6  # the price of long requests
    assert reply.usage.cost == tokens + Decimal("0.15")
    trace = await store.traces.get(reply.trace_id)
    assert [s.status for s in trace.spans if s.name == "web_search"] == ["ok"] * 15


async def test_a_pause_is_not_continued_past_the_ceiling_and_the_session_goes_on(cases):
    provider, session = replaying(cases["anthropic/pause-turn"]), Store().session("s", user="u")
    del provider.answers[1]
    agent = Agent(provider.adapter, tools=[WebSearch()])
    reply = await agent.run("Search.", session=session, max_cost=1)
    assert (reply.finish_reason, len(provider.bodies)) == ("length", 1)
    assert "limit" in reply.degradations[-1].reason
    await agent.run("Never mind.", session=session)  # its last call has no result
    assert "server_tool_use" not in json.dumps(provider.bodies[-1])


def gemini(*parts, finish="STOP", **fields):
    candidate = {"content": {"parts": list(parts)}, "finishReason": finish, **fields}
    return {
        "candidates": [candidate],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
    }


def claude(*blocks, stop="end_turn", **fields):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return {"content": list(blocks), "stop_reason": stop, "usage": usage, **fields}


def openai(*items):
    return {
        "status": "completed",
        "output": list(items),
        "usage": {"input_tokens": 10, "output_tokens": 5},
    }


def said(text, *annotations):
    content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    return {"type": "message", "id": "msg_1", "content": content}


def ran(code):
    return {
        "type": "code_interpreter_call",
        "id": "ci_1",
        "status": "completed",
        "code": code,
        "container_id": "cntr_1",
        "outputs": [],
    }


def made(id, filename):
    return {
        "type": "container_file_citation",
        "container_id": "cntr_1",
        "file_id": id,
        "filename": filename,
    }


async def test_geminis_continuation_goes_on_with_its_token_but_not_for_ever():
    more = gemini({"text": "One, "}, finish="CONTINUATION", continuationToken="dG9r")
    provider = Provider(Google, more, gemini({"text": "two."}))
    reply, _ = await streamed(Agent(provider.adapter), "Count.")
    assert (reply.text, reply.finish_reason, reply.usage.output_tokens) == ("One, two.", "stop", 10)
    assert provider.bodies[1] == {**provider.bodies[0], "continuationToken": "dG9r"}
    endless = Provider(Google, *[more] * 20)
    reply = await Agent(endless.adapter).run("Count.")
    assert (reply.finish_reason, len(endless.bodies)) == ("length", 11)


@pytest.mark.parametrize("seed", range(10))
async def test_offsets_are_right_in_any_script(seed):
    chance = random.Random(seed)
    before, cited, after = ("".join(chance.choices("aé東😀م ", k=9)) + "." for _ in range(3))
    text, url = before + cited + after, "https://example.org/"
    span = {"start_index": len(before), "end_index": len(before + cited)}
    source = {
        "type": "web_search_result_location",
        "url": url,
        "title": "T",
        "encrypted_index": "e",
    }

    def grounding(skipped, **more):
        start = len(skipped.encode())
        segment = {"startIndex": start, "endIndex": start + len(cited.encode()), **more}
        supports = [{"segment": segment, "groundingChunkIndices": [0]}]
        return {
            "groundingChunks": [{"web": {"uri": url, "title": "T"}}],
            "groundingSupports": supports,
        }

    thought = {"text": "Hmm é.", "thought": True}
    pieces = [gemini({"text": letter}, finish=None) for letter in text]
    for fake, answer in [
        (
            Responses,
            openai(
                said("Ü. "), said(text, {"type": "url_citation", "url": url, "title": "T", **span})
            ),
        ),
        (
            Messages,
            claude(
                {"type": "text", "text": before},
                {"type": "text", "text": cited, "citations": [source]},
            ),
        ),
        (Google, gemini({"text": text}, groundingMetadata=grounding(before))),
        (
            Google,
            gemini(
                thought,
                {"text": before},
                {"text": cited},
                groundingMetadata=grounding("", partIndex=2),
            ),
        ),
        (
            Google,
            gemini(
                thought, {"text": text}, groundingMetadata=grounding("Hmm é." + before, text=cited)
            ),
        ),
        (Google, sse(*pieces, gemini(groundingMetadata=grounding(before)))),
    ]:
        reply, _ = await streamed(Agent(Provider(fake, answer).adapter, tools=[WebSearch()]), "Hi")
        (citation,) = reply.citations
        assert (reply.text[citation.start : citation.end], citation.url, citation.title) == (
            cited,
            url,
            "T",
        )


async def test_a_chat_completions_model_that_searches_by_itself_is_cited_too():
    source = {"url_citation": {"url": "https://a.test", "start_index": 3, "end_index": 5}}
    deltas = [{"annotations": [source]}, {"content": "😀: "}, {"content": "東京."}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    stream = sse(*events, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")
    reply, _ = await streamed(Agent(Provider(Chat, stream).adapter), "Where?")
    assert [(c.url, reply.text[c.start : c.end]) for c in reply.citations] == [
        ("https://a.test", "東京")
    ]


def citing(index, page):
    place = (
        {"type": "page_location", "start_page_number": page} if page else {"type": "char_location"}
    )
    return claude(
        {"type": "text", "text": "It says so.", "citations": [{**place, "document_index": index}]}
    )


async def test_a_documents_citation_names_its_key_and_its_page_in_the_whole():
    provider, session = (
        Provider(Messages, citing(1, 2), citing(3, None), citing(99, 1)),
        Store().session("s", user="u"),
    )
    agent = Agent(provider.adapter)
    short, long = [await session.assets.add(pdf(pages)) for pages in (1, 9)]
    await session.append(
        Message.user("Read.", short, DocumentPart(key=long.key, view=View(pages=(4, 7))))
    )
    (cut,) = (await agent.run(session=session)).citations
    assert (cut.key, cut.page, cut.url, cut.title) == (long.key, 7, None, "report.pdf")

    other = await session.assets.add(pdf(8))
    await session.append(
        Message.user("And?", DocumentPart(key=other.key, view=View(pages=(2, 5), as_text=True)))
    )
    (read,) = (await agent.run(session=session)).citations
    assert (read.key, read.page) == (other.key, 5)
    assert "page 5 of" in provider.bodies[-1]["messages"][-1]["content"][-1]["source"]["data"]

    await session.assets.delete(short.key)  # every index moves
    reply = await agent.run("Sure?", session=session)
    assert (reply.citations, "citation" in reply.degradations[-1].reason) == ([], True)
    assert "document_index" not in json.dumps(provider.bodies[-1])
    assert (await session.messages())[1].citations == [cut]


@pytest.mark.parametrize("fake", [Responses, Messages, Google])
async def test_a_data_file_reaches_the_sandbox_once_and_is_erased(fake):
    provider, session = Provider(fake), Store().session("s", user="u")
    agent = Agent(provider.adapter, tools=[CodeExecution()])
    kept_back = [
        Media(b"a,b\nlabel,1\n", filename="a.csv", label_only=True),
        Media(b"a,b\nonce,1\n", filename="b.csv", this_turn_only=True),
    ]
    reply = await agent.run(
        "Sum.", Media(CSV, filename="Private name.csv"), *kept_back, session=session
    )
    assert [d.key for d in reply.degradations if "code" in d.reason] == ["user_upload_003"]
    await agent.run("Again, with user_upload_002.", session=session)
    ((id, upload),) = provider.fake.files.items()
    assert (CSV in upload, b"Private" in upload, provider.fake.uploads) == (True, False, 1)
    assert fake is Google or b'filename="user_upload_001.csv"' in upload
    assert all(id in json.dumps(body) for body in provider.bodies)
    await session.assets.delete("user_upload_001")
    assert not provider.fake.files


async def test_a_file_that_only_code_can_read_is_no_error_unless_code_cannot_have_it():
    provider = Provider(Messages)
    agent = Agent(provider.adapter, tools=[CodeExecution()])
    reply = await agent.run("Sum.", Media(PARQUET, filename="a.parquet"), spreadsheet())
    assert (len(provider.fake.files), [d for d in reply.degradations if d.kind == "omitted"]) == (
        2,
        [],
    )
    with pytest.raises(UnsupportedMediaError, match="this turn only"):
        await agent.run("Sum.", Media(PARQUET, filename="a.parquet", this_turn_only=True))
    agent = Agent(Provider(Google).adapter, tools=[CodeExecution()])
    assert "takes only text/csv" in (await agent.run("Sum.", spreadsheet())).degradations[-1].reason


async def test_made_files_become_assets_with_parents_and_their_links_come_alive():
    text = "See [it](sandbox:/mnt/data/my%20sums (1).csv), [lost](sandbox:/mnt/data/b.csv). Source."
    source = {
        "type": "url_citation",
        "url": "https://a.test",
        "start_index": len(text) - 7,
        "end_index": len(text),
    }
    files = made("cfile_1", "my sums (1).csv"), made("cfile_2", "b.csv"), made("cfile_3", "c.png")
    answer = openai(ran("open('user_upload_002.xlsx')"), said(text, *files, source))
    events = [{"type": "response.output_text.delta", "delta": letter} for letter in text]
    stream = sse(*events, {"type": "response.completed", "response": answer})
    contents = {
        "cfile_1": CSV,
        "cfile_2": httpx.Response(404),
        "cfile_3": b"",
    }
    agent = Agent(Provider(Responses, stream, made=contents).adapter, tools=BOTH)
    reply, events = await streamed(agent, "Sum.", Media(CSV, filename="a.csv"), spreadsheet())
    (asset,) = reply.assets
    assert (asset.filename, asset.parents, await asset.read()) == (
        "my sums (1).csv",
        ("user_upload_002",),
        CSV,
    )
    assert reply.text.startswith(f"See [it](asset:{asset.key}), ")
    assert "".join(event.text for event in of(events, "text_delta")) == reply.text
    assert [event.asset.key for event in of(events, "asset_referenced")] == [asset.key]
    assert [reply.text[c.start : c.end] for c in reply.citations] == ["Source."]
    assert all(any(word in d.reason for d in reply.degradations) for word in ("b.csv", "damaged"))
    assert reply.usage.sandboxes == 1
    assert reply.usage.cost > Decimal("0.03")


@pytest.mark.parametrize("is_lost", [False, True])
async def test_made_files_of_one_name_are_not_mixed_up(is_lost):
    text = "[A](sandbox:/mnt/data/a/sum.csv) [B](sandbox:/mnt/data/b/sum.csv)"
    answer = openai(ran("1"), said(text, made("cfile_1", "sum.csv"), made("cfile_2", "sum.csv")))
    contents = {"cfile_1": httpx.Response(404) if is_lost else CSV, "cfile_2": CSV * 2}
    reply = await Agent(Provider(Responses, answer, made=contents).adapter, tools=BOTH).run("Sum.")
    keys = re.findall(r"asset:(\w+)", reply.text)
    linked = [await (await reply.session.assets.get(key)).read() for key in keys]
    assert linked == ([] if is_lost else [CSV, CSV * 2])


def claude_made(*ids, box="box"):
    call = {"type": "server_tool_use", "id": box, "name": "bash_code_execution", "input": {}}
    output = {"type": "bash_code_execution_result", "stdout": "", "stderr": "", "return_code": 0}
    output["content"] = [{"type": "bash_code_execution_output", "file_id": id} for id in ids]
    result = {"type": "bash_code_execution_tool_result", "tool_use_id": box, "content": output}
    container = {"id": box, "expires_at": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    return claude(call, result, {"type": "text", "text": "Done."}, container=container)


async def test_anthropics_copy_of_a_file_that_becomes_no_asset_is_erased_at_once():
    ids = [f"file_{n}" for n in range(51)]
    provider = Provider(
        Messages, claude_made(*ids), made={"file_0": httpx.Response(404), "file_1": b""}
    )
    reply = await Agent(provider.adapter, tools=BOTH).run("Plot.")
    assert (len(reply.assets), sorted(provider.deleted)) == (48, ["file_0", "file_1", "file_50"])


@pytest.mark.parametrize("key", ["user_upload_001", "gen_v1_model"])
@pytest.mark.parametrize("fake", [Messages, Responses])
async def test_a_sandbox_that_holds_an_erased_file_is_not_used_again(fake, key):
    def answer(box, *ids):
        files = (made(id, "a.png") for id in ids)
        run = ran("1") | {"container_id": box}
        return claude_made(*ids, box=box) if fake is Messages else openai(run, said("A.", *files))

    provider = Provider(fake, answer("first-box", "cfile_1"), answer("second-box"))
    provider.made_file = lambda request, id, content, usual=provider.made_file: (
        usual(request, id, content) if id == "cfile_1" else provider.fake.handle(request)
    )
    agent = Agent(provider.adapter, tools=BOTH)
    session = (await agent.run("Sum.", Media(CSV, filename="a.csv"))).session
    await session.assets.delete(key)
    for _ in range(2):
        await agent.run("Again.", session=session)
    used = [set(re.findall(r"\w+-box", json.dumps(body))) for body in provider.bodies]
    assert used == [set(), set(), {"second-box"}]


async def test_a_made_file_with_the_wrong_ending_is_kept_as_what_it_is():
    answer = openai(ran("1"), said("[It](sandbox:/mnt/data/a.xlsx)", made("cfile_1", "a.xlsx")))
    reply = await Agent(Provider(Responses, answer, made={"cfile_1": CSV}).adapter, tools=BOTH).run(
        "Sum."
    )
    assert (reply.text, await reply.assets[0].read()) == (f"[It](asset:{reply.assets[0].key})", CSV)


async def test_geminis_plot_is_an_asset_made_from_the_files_that_it_had():
    Image.new("RGB", (8, 8)).save(plot := io.BytesIO(), "PNG")
    picture = {
        "inlineData": {"mimeType": "image/png", "data": base64.b64encode(plot.getvalue()).decode()}
    }
    steps = (
        {"executableCode": {"language": "PYTHON", "code": "plot()"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK"}},
    )
    provider = Provider(Google, gemini(*steps, picture, {"text": "There."}))
    agent = Agent(provider.adapter, tools=BOTH)
    reply = await agent.run("Plot.", Media(CSV, filename="a.csv"))
    assert ([a.parents for a in reply.assets], reply.usage.output_images) == (
        [("user_upload_001",)],
        0,
    )
    await agent.run("Thanks.", session=reply.session)
    assert provider.bodies[1]["contents"][1]["parts"][:2] == list(steps)


async def test_a_label_only_file_stays_out_of_the_sandbox_when_the_model_looks_or_it_is_packed():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("inner.csv", CSV + b"c,1\n")
    provider = Provider(Messages)
    provider.fake.calls = [("view_asset", {"key": f"user_upload_00{n}"}) for n in (1, 3)]
    files = (
        Media(data, filename=name, label_only=True)
        for data, name in [(CSV, "a.csv"), (packed.getvalue(), "b.zip")]
    )
    await Agent(provider.adapter, tools=BOTH).run("Look.", *files)
    sent = json.dumps(provider.bodies[-1])
    assert (sent.count("a,40") + sent.count("a | 40"), provider.fake.uploads) == (2, 0)


async def test_a_plot_that_comes_twice_is_one_asset(cases):
    case = cases["openai-responses/code-plot-stream"]
    (expected,) = case["expect"]["turns"]
    first = await Agent(replaying(case).adapter, tools=BOTH).run("Plot.")
    plot = await first.assets[0].read()
    assert hashlib.sha256(plot).hexdigest() == expected["inline_media"][0]["sha256"]
    provider = replaying(case, made={file["file_id"]: plot for file in expected["files"]})
    reply = await Agent(provider.adapter, tools=BOTH).run("Plot.")
    (asset,) = reply.assets
    assert (asset.filename, f"(asset:{asset.key})" in reply.text) == (
        "y_eq_x_squared_plot.png",
        True,
    )


async def test_anthropics_copy_of_a_made_file_goes_with_the_asset(cases):
    provider = replaying(cases["anthropic/code-slides-stream"])
    reply = await Agent(provider.adapter, tools=BOTH).run("Slides.")
    await reply.session.assets.delete(reply.assets[0].key)
    assert provider.deleted == provider.fetched != []


@pytest.mark.parametrize(("minutes", "reused"), [(30, True), (-30, False)])
async def test_anthropics_sandbox_is_used_again_while_it_lasts(minutes, reused):
    call = {
        "type": "server_tool_use",
        "id": "s1",
        "name": "bash_code_execution",
        "input": {"command": "ls"},
    }
    output = {
        "type": "bash_code_execution_result",
        "stdout": "a",
        "stderr": "",
        "return_code": 0,
        "content": [],
    }
    result = {"type": "bash_code_execution_tool_result", "tool_use_id": "s1", "content": output}
    container = {
        "id": "box",
        "expires_at": (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat(),
    }
    provider = Provider(
        Messages, claude(call, result, {"type": "text", "text": "A."}, container=container)
    )
    agent = Agent(provider.adapter, tools=BOTH)
    await agent.run("Again.", session=(await agent.run("List.")).session)
    assert provider.bodies[1].get("container") == ("box" if reused else None)


async def test_an_expired_container_does_not_end_the_session():
    expired = httpx.Response(400, json={"error": {"message": "Container is expired."}})
    provider = Provider(Responses, openai(ran("print(1)"), said("One.")), expired)
    agent = Agent(provider.adapter, tools=BOTH)
    first = await agent.run("Count.")
    reply = await agent.run("Again.", session=first.session)
    assert ["cntr_1" in json.dumps(body) for body in provider.bodies] == [False, True, False]
    assert (reply.text, "print(1)" in json.dumps(provider.bodies[-1])) == ("Hello there.", True)
    question, answer, *_ = await first.session.messages()
    old = answer.model_copy(update={"created_at": answer.created_at - timedelta(minutes=30)})
    await provider.adapter.generate(GenerateRequest([question, old, question]))
    assert "cntr_1" not in json.dumps(provider.bodies[-1])


def weather(city: str) -> str:
    """Get the weather."""
    return "Sunny."


@pytest.mark.parametrize(
    ("fake", "other"),
    [
        (Responses, {"type": "image_generation"}),
        (Messages, {"type": "web_fetch_20250910", "name": "web_fetch"}),
        (Google, {"urlContext": {}}),
    ],
)
async def test_all_three_kinds_of_tool_go_side_by_side(fake, other):
    provider = Provider(fake)
    provider.fake.calls = [("weather", {"city": "Oslo"})]
    settings = ModelSettings(provider_options={provider.adapter.preset.name: {"tools": [other]}})
    search = WebSearch(provider_options={"anthropic": {"max_uses": 3}})
    await Agent(provider.adapter, tools=[weather, search, CodeExecution()], settings=settings).run(
        "Hi"
    )
    body = provider.bodies[-1]
    assert (len(body["tools"]), body["tools"][-1], "Sunny." in json.dumps(body)) == (4, other, True)
    assert ("max_uses" in json.dumps(body)) == (fake is Messages)
    assert fake is not Google or body["toolConfig"] == {"includeServerSideToolInvocations": True}


async def test_a_model_that_cannot_mix_tools_is_offered_no_built_in_one():
    provider = Provider(Google, model="gemini-2.5-flash")
    await Agent(provider.adapter, tools=[WebSearch()]).run("Hi", Media(CSV, label_only=True))
    assert provider.bodies[0]["tools"] == [{"googleSearch": {}}]


async def test_an_answer_that_is_resumed_after_a_broken_stream_keeps_its_citations():
    begun = "The first half of a long answer, which then goes on to say that "
    rest = "then goes on to say that it rains."
    source = {"type": "url_citation", "url": "https://a.test", "start_index": 25, "end_index": 34}
    broken = Provider(Responses, sse({"type": "response.output_text.delta", "delta": begun}))
    backup = Provider(Responses, openai(said(rest, source)), model="gpt-5.5")
    reply, _ = await streamed(Agent([broken.adapter, backup.adapter], tools=BOTH), "Weather?")
    assert [reply.text[c.start : c.end] for c in reply.citations] == ["it rains."]


async def test_a_result_that_comes_after_the_agents_own_tool_round_finds_its_call():
    call = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}}
    own = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    provider = Provider(
        Messages, claude(call, own, stop="tool_use"), claude(result, {"type": "text", "text": "A."})
    )
    agent = Agent(provider.adapter, tools=[weather, WebSearch()])
    await agent.run("Again.", session=(await agent.run("Both.")).session)
    assert provider.bodies[1]["messages"][1]["content"] == [call, own]
    assert provider.bodies[2]["messages"][3]["content"][0] == result


async def test_typed_output_is_what_follows_the_last_search():
    call = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
    first, *rest = (
        {"type": "text", "text": t} for t in ("Let me look.", '```json\n{"city": "', 'Lima"}\n```')
    )
    provider = Provider(Messages, claude(first, call, result, *rest))
    agent = Agent(provider.adapter, tools=[WebSearch()], output_type=dict[str, str])
    assert (await agent.run("Where?")).text == '{"city": "Lima"}'


async def test_a_model_without_the_tool_is_refused_or_passed_over(monkeypatch):
    lacking, able, session = Provider(Chat), Provider(Google), Store().session("s", user="u")
    with pytest.raises(ConfigurationError, match=r"has no WebSearch\(\)"):
        await Agent(lacking.adapter, tools=[WebSearch()]).run("Hi", session=session)
    assert not await session.messages()
    reply = await Agent([lacking.adapter, able.adapter], tools=[WebSearch()]).run("Hi")
    assert (reply.model, lacking.bodies) == (able.adapter.id, [])
    with pytest.raises(ConfigurationError, match="brackets"):
        Agent(able.adapter, tools=[WebSearch])

    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    named = adapters.resolve_model("openai:gpt-4.1")  # it would otherwise use Chat Completions
    named.service = (responses := Provider(Responses)).adapter.service
    await Agent(named, tools=[WebSearch()]).run("Hi")
    assert responses.bodies[0]["tools"] == [{"type": "web_search"}]
