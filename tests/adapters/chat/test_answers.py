"""A failure never looks like success, and what it cost is counted."""

import asyncio
import json
import re

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from multimodal_kit import Agent, errors
from multimodal_kit.messages import GenerateRequest, Message, ModelSettings, ToolSpec
from tests.adapters.chat.fakes import FAKES, Chat, Google, Messages, Responses, client, sse

HELLO = Message.user("Hello")
TOOLS = [ToolSpec(name, "", {"type": "object", "properties": {}}) for name in ("weather", "news")]


def answering(fake, change, **options):
    """A server whose whole answers pass through `change`."""
    server = fake(**options)
    usual = server.answer
    server.answer = lambda *arguments: change(usual(*arguments))
    return server


def ended_by(fake, reason):
    def change(answer):
        if fake is Chat:
            answer["choices"][0]["finish_reason"] = reason
        elif fake is Responses:
            answer |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        elif fake is Messages:
            answer["stop_reason"] = reason
        else:
            answer["candidates"][0]["finishReason"] = reason
        return answer

    return answering(fake, change)


@pytest.mark.parametrize(
    ("fake", "reason", "ours"),
    [
        (Chat, "content_filter", "refusal"),
        (Responses, "content_filter", "refusal"),
        (Responses, "reasoning_deadline_exceeded", "unknown"),
        (Messages, "refusal", "refusal"),
        (Messages, "schema_enforcement_failed", "unknown"),
        (Google, "MODEL_ARMOR", "refusal"),
        (Google, "ESCALATION", "refusal"),
        *((fake, "next_year", "unknown") for fake in FAKES),
    ],
)
async def test_tools_do_not_run_after_an_answer_that_ended_badly(fake, reason, ours):
    ran = []

    async def pay() -> None:
        """Pay."""
        ran.append(True)

    server = ended_by(fake, reason)
    server.calls = [("pay", {})]
    reply = await Agent(server.adapter, tools=[pay]).run("Pay.")
    assert (reply.finish_reason, ran) == (ours, [])
    told = " ".join(degradation.reason for degradation in reply.degradations)
    assert "pay" in told
    assert reason in told or ours == "refusal"


async def test_an_incomplete_answer_with_no_reason_is_not_blamed_on_its_length():
    reply = await Agent(ended_by(Responses, None).adapter).run("Hi")
    assert reply.finish_reason == "unknown"
    assert "incomplete" in reply.degradations[0].reason


@pytest.mark.parametrize(
    ("fake", "blocks", "block"),
    [
        (Messages, lambda a: a["content"], {"type": "hologram"}),
        (Responses, lambda a: a["output"], {"type": "hologram"}),
        (Google, lambda a: a["candidates"][0]["content"]["parts"], {"hologram": {}}),
    ],
)
async def test_a_block_that_is_dropped_is_reported(fake, blocks, block):
    server = answering(fake, lambda answer: blocks(answer).append(block) or answer)
    response = await server.adapter.generate(GenerateRequest([HELLO]))
    ((kind, reason),) = [(d.kind, d.reason) for d in response.degradations]
    assert (response.message.text, kind, "hologram" in reason) == ("Hello there.", "omitted", True)


@pytest.mark.parametrize("fake", FAKES)
@pytest.mark.parametrize("cap", [100, None])
async def test_a_plain_answer_has_its_id_and_no_degradation(fake, cap):
    request = GenerateRequest([HELLO], settings=ModelSettings(max_output_tokens=cap))
    response = await fake().adapter.generate(request)
    assert (response.provider_response_id, response.degradations) == ("answer_1", ())


@pytest.mark.parametrize(
    ("between", "replayed"),
    [
        ([], 3),
        ([{"type": "text", "text": "So."}], 3),
        ([{"type": "text", "text": "\n\n"}], 1),
        ([{"type": "text", "text": ""}], 1),
        ([{"type": "next_years_block"}], 1),
    ],
)
async def test_thinking_blocks_never_become_neighbours(between, replayed):
    def change(answer):
        thinking, text = answer["content"]
        answer["content"] = [dict(b) for b in (thinking, *between, thinking, thinking, text)]
        return answer

    server = answering(Messages, change)
    answer = (await server.adapter.generate(GenerateRequest([HELLO]))).message
    await server.adapter.generate(GenerateRequest([HELLO, answer, HELLO]))
    assert json.dumps(server.body).count(server.signature) == replayed


async def spoken(pieces, **request):
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    body = sse(*events, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")
    adapter = Chat(http_client=client(lambda _: httpx.Response(200, content=body))).adapter
    *deltas, end = [event async for event in adapter.stream(GenerateRequest([HELLO], **request))]
    kinds = ("reasoning", "text")
    streamed = ["".join(d.text for d in deltas if d.type == f"{kind}_delta") for kind in kinds]
    parts = end.response.message.parts
    assert streamed == ["".join(p.text for p in parts if p.type == kind) for kind in kinds]
    return streamed


@given(
    words=st.lists(st.sampled_from(["<think>", "</think>", "<", "\n", "a", "b", "c"]), max_size=12),
    stop=st.lists(st.sampled_from(["abc", "b", "\n\n", "ca"]), max_size=2),
    size=st.integers(1, 9),
)
async def test_reasoning_tags_and_stop_sequences_are_found_however_text_is_cut(words, stop, size):
    text = "".join(words)
    tagged = re.match(r"\s*<think>(.*?)(?:</think>\s*|\Z)", text, re.S)
    reasoning, answer = (tagged[1], text[tagged.end() :]) if tagged else ("", text)
    answer = answer[: min((answer.index(s) for s in stop if s in answer), default=None)]
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert await spoken(pieces, settings=ModelSettings(stop=stop)) == [reasoning, answer]


@pytest.mark.parametrize("opening", ["<think>", ""])
async def test_reasoning_in_the_text_does_not_break_a_typed_output(opening):
    class Place(BaseModel):
        city: str

    def change(answer):
        words = f'{opening}Peru, so {{Lima}}.</think>\n```json\n{{"city": "Lima"}}\n```'
        answer["choices"][0]["message"]["content"] = words
        return answer

    server = answering(Chat, change)
    reply = await Agent(server.adapter, output_type=Place).run("Where?")
    assert (reply.output.city, len(server.bodies)) == ("Lima", 1)


@pytest.mark.parametrize("cap", [None, 16, 100])
async def test_stop_works_on_an_api_that_has_none(cap):
    settings = ModelSettings(stop=[" there"], max_output_tokens=cap)
    request = GenerateRequest([HELLO], settings=settings)
    response = await Responses().adapter.generate(request)
    assert (response.message.text, response.finish_reason) == ("Hello", "stop")


@pytest.mark.parametrize(
    "server",
    [Messages, lambda: Chat("deepseek-flash", provider="deepseek")],
    ids=["claude", "deepseek"],
)
async def test_a_tool_is_asked_for_in_words_where_it_cannot_be_forced(server):
    server = server()
    request = GenerateRequest([HELLO], tools=TOOLS, settings=ModelSettings(tool_choice="weather"))
    response = await server.adapter.generate(request)
    assert "tool_choice" not in server.body
    assert "weather" in str(server.body["messages"][-1])
    assert (response.finish_reason, response.degradations[0].kind) == ("tool_calls", "adjusted")


async def test_a_call_that_was_asked_for_in_words_must_come():
    server, usual = Messages(), Messages.answer
    ignored = iter([True, False, True, True])
    server.answer = lambda words, calls, cut: usual(
        server, words, (not next(ignored) and calls) or [], cut
    )
    request = GenerateRequest([HELLO], tools=TOOLS, settings=ModelSettings(tool_choice="required"))
    *deltas, end = [event async for event in server.adapter.stream(request)]
    assert "text_delta" not in {delta.type for delta in deltas}
    assert (end.response.finish_reason, end.response.usage.input_tokens) == ("tool_calls", 2000)
    with pytest.raises(errors.ProviderError, match="asked twice") as caught:
        await server.adapter.generate(request)
    assert (len(server.bodies), caught.value.usage.input_tokens) == (4, 2000)


def slow(fake, pause, *, breaks=0, **options):
    """A server that is silent for `pause` between the quarters of a stream."""

    async def handle(request):
        body = server.handle(request).content
        streamed, quarter = body.startswith(b"data:"), len(body) // 4 + 1

        async def chunks():
            for start in range(0, len(body), quarter):
                await asyncio.sleep(pause)
                if start and len(server.bodies) <= breaks:
                    raise httpx.ReadError("lost")
                yield body[start : start + quarter]

        await asyncio.sleep(0 if streamed else pause * 4)
        return httpx.Response(200, content=chunks())

    server = fake(http_client=client(handle), **options)
    return server


@pytest.mark.parametrize("fake", FAKES)
async def test_an_answer_that_outlasts_the_timeout_is_streamed_underneath(fake):
    server = slow(fake, 0.1, timeout=0.35, stall_timeout=0.01)
    assert (await server.adapter.generate(GenerateRequest([HELLO]))).message.text == "Hello there."


@pytest.mark.parametrize("cap", [1, None])
async def test_a_call_that_times_out_is_sent_once_and_counted_once(cap):
    server = slow(Chat, 60, timeout=0.05, max_retries=2)
    with pytest.raises(errors.ProviderTimeoutError) as caught:
        await Agent(server.adapter, settings=ModelSettings(max_output_tokens=cap)).run("Hello")
    assert (len(server.bodies), caught.value.usage.estimated_calls) == (1, 1)


async def test_every_stream_that_stalls_is_counted():
    server = slow(Chat, 60, timeout=0.02, stall_timeout=0.02, max_retries=1)
    with pytest.raises(errors.ProviderTimeoutError) as caught:
        async with Agent(server.adapter).stream("Hello") as events:
            [event async for event in events]
    assert caught.value.usage.estimated_calls == len(server.bodies) == 3


async def test_an_answer_that_breaks_off_underneath_is_retried_and_counted():
    server = slow(Chat, 0, breaks=1, max_retries=1)
    response = await server.adapter.generate(GenerateRequest([HELLO], estimated_tokens=7))
    assert response.message.text == "Hello there."
    assert (response.usage.input_tokens, response.usage.estimated_calls) == (1007, 1)


@pytest.mark.parametrize(
    "odd", [{"prompt_tokens": n} for n in (2**70, -5, "many")] + [{"cost": n} for n in (1e300, -3)]
)
async def test_usage_that_cannot_be_right_is_unknown_and_the_answer_is_kept(odd):
    server = answering(Chat, lambda answer: answer["usage"].update(odd) or answer)
    reply = await Agent(server.adapter).run("Hi")
    assert (reply.text, reply.usage.input_tokens, reply.usage.cost) == ("Hello there.", None, None)


@pytest.mark.parametrize(
    "odd", [{"start_index": -3}, {"start_index": 6}, {"end_index": "5"}, {"url": None}]
)
async def test_a_citation_that_cannot_be_right_is_reported_and_the_rest_is_kept(odd):
    good = {"type": "url_citation", "url": "https://a.test", "start_index": 0, "end_index": 5}

    def cite(answer):
        answer["output"][-1]["content"][0]["annotations"] = [good | odd, good]
        return answer

    settings = ModelSettings(max_output_tokens=100)
    reply = await Agent(answering(Responses, cite).adapter, settings=settings).run("Hi")
    assert [reply.text[it.start : it.end] for it in reply.citations] == ["Hello"]
    assert "citation" in reply.degradations[0].reason


@pytest.mark.parametrize(("words", "kinds"), [(1000, []), (5000, ["trimmed"])])
async def test_a_prompt_that_ollama_cuts_in_silence_is_reported(words, kinds):
    server = Chat("qwen3", provider="ollama")  # which always counts 1,000 tokens
    reply = await Agent(server.adapter).run("word " * words)
    assert [degradation.kind for degradation in reply.degradations] == kinds


@pytest.mark.parametrize("fake", FAKES)
@pytest.mark.parametrize("name", ["multi_tool_use.parallel", "", "ls -l " * 50], ids=len)
async def test_a_made_up_tool_name_goes_back_in_a_form_that_providers_take(fake, name):
    server = fake()
    server.calls = [(name, {})]
    reply = await Agent(server.adapter).run("Hi")
    sent = re.findall(r'"name": "(.*?)"', json.dumps(server.body))
    assert sent
    assert all(re.fullmatch(r"[\w-]{1,64}", each) for each in sent)
    assert (await reply.session.messages())[1].tool_calls[0].name == name
