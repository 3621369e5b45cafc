"""Copies of an agent, sub-agents, results that come later, and sync callers."""

import asyncio
import subprocess
import sys
import threading
from decimal import Decimal

import pytest

from multimodal_kit import (
    AfterTool,
    Agent,
    Capabilities,
    ConfigurationError,
    Deferred,
    GenerateResponse,
    HistoryError,
    ImageAsset,
    LimitError,
    Media,
    Message,
    RunContext,
    Store,
    TextDelta,
    ToolError,
    TurnEnd,
    Usage,
    run_sync,
    tool,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.context.engines import Ocr
from tests.pictures import last_result, picture, text_of

FIRST = "user_upload_001"


@tool(paid=True)
async def tint(image: ImageAsset) -> Media:
    """Tint an image."""
    return Media(picture("blue"))


async def render(run: RunContext, scene: str, source: ImageAsset | None = None) -> Media:
    """Render a scene."""
    raise Deferred(f"job-{scene}-{run.call_id}")


async def test_a_copy_changes_what_it_is_told_and_shares_the_rest():
    first, second = ScriptedModel("1", repeat=True), ScriptedModel("2", id="scripted:other")
    agent = Agent(first, tools=[tint], instructions="Be brief.", output_type=int, ocr=Ocr())
    polite = agent.with_options(instructions="Be kind.")
    assert ((await polite.run("Hi")).output, first.requests[0].messages[0].text) == (1, "Be kind.")
    assert (polite.router, polite.tools) == (agent.router, agent.tools)
    other = agent.with_options(model=second, output_type=str)
    assert ((await other.run("Hi")).output, other.router.ocr) == ("2", agent.router.ocr)
    assert agent.with_options(ocr=None).router.ocr is None
    with pytest.raises(TypeError, match="colour"):
        agent.with_options(colour="red")


async def test_copies_make_a_named_model_once(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    async with Agent(ScriptedModel()) as agent:
        one, two = (agent.with_options(model="openai:gpt-4o") for _ in range(2))
        assert one.router.models == two.router.models


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount: amount > 100,
        lambda arguments: arguments["amount"] > 100,
        lambda run, **given: given["amount"] > run.deps,
    ],
)
async def test_approval_may_depend_on_the_arguments(session, rule):
    @tool(needs_approval=rule)
    def refund(order: str, amount: int) -> str:
        return "refunded"

    calls = [call("refund", order="a", amount=amount) for amount in (5, 500)]
    reply = await Agent(ScriptedModel(calls), tools=[refund]).run("Go", session=session, deps=100)
    assert (reply.pending, (await session.messages())[-1].text) == ([calls[1]], "refunded")
    with pytest.raises(ConfigurationError, match="takes amout"):
        tool(refund.function, needs_approval=lambda amout: True)


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([[tint]], "Spread a list"),
        ([Agent(ScriptedModel())], "as_tool"),
        (["tint"], "str is not a tool"),
        (tint, "a list"),
    ],
)
def test_what_is_no_tool_is_named(tools, words):
    with pytest.raises(ConfigurationError, match=words):
        Agent(ScriptedModel(), tools=tools)


async def test_a_sub_agent_works_under_its_callers_keys_and_trace(session):
    inner = ScriptedModel(call("tint", image=FIRST), "Too red, so I tinted it.")
    critic = Agent(inner, tools=[tint], instructions=lambda run: f"Serve {run.deps}.")
    outer = ScriptedModel(call("critic", prompt="Judge it", assets=[FIRST]), "Done.")
    agent = Agent(outer, tools=[critic.as_tool("critic", "Judges a design.")])
    reply = await agent.run("My poster", picture(), session=session, deps="Ann")
    assert list(inner.requests[0].media) == [FIRST]
    assert ("My poster" in text_of(inner.requests[0]), inner.requests[0].messages[0].text) == (
        False,
        "Serve Ann.",
    )
    assert [(a.key, a.parents) for a in reply.assets] == [("gen_v1_tint", (FIRST,))]
    assert "gen_v1_tint" in outer.requests[1].media
    assert [m.text for m in await session.messages()][2:] == ["Too red, so I tinted it.", "Done."]
    spans = (await session.store.traces.get(reply.trace_id)).spans
    calls = [span.attributes["usage"]["input_tokens"] for span in spans if span.kind == "model"]
    assert (len(calls), sum(calls)) == (4, reply.usage.input_tokens)
    assert await session.usage() == reply.usage
    assert [summary.id for summary in (await session.store.maintenance.sessions()).items] == [
        "chat"
    ]


async def test_a_sub_agent_stops_at_its_callers_ceilings():
    def dear(answer):
        usage = Usage(input_tokens=400, output_tokens=0, cost=Decimal(0))
        return GenerateResponse(Message.assistant(answer), usage=usage)

    inner = ScriptedModel(dear(call("tint", image=FIRST)), repeat=True)
    helper = Agent(inner, tools=[tint]).as_tool("helper", "Helps.")
    agent = Agent(ScriptedModel(call("helper", prompt="Go"), repeat=True), tools=[helper])
    with pytest.raises(LimitError) as raised:
        await agent.with_options(max_generations=1).run("Go", picture(), max_tokens=1500)
    assert 1000 < raised.value.usage.input_tokens < 2000
    assert "max_generations" in last_result(inner.requests[2]).text


async def test_a_sub_agent_is_cancelled_with_its_caller_and_reports_its_degradations(session):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def stall(request):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    blind = Capabilities(input_types=frozenset())
    helper = Agent(ScriptedModel("Read.", stall, capabilities=blind), ocr=Ocr())
    asking = call("helper", prompt="Read", assets=[FIRST])
    agent = Agent(ScriptedModel(asking, "ok", asking), tools=[helper.as_tool("helper", "Reads.")])
    reply = await agent.run("Go", picture(), session=session)
    assert [step.key for step in reply.degradations] == [FIRST]
    turn = asyncio.create_task(agent.run("Again", session=session))
    await started.wait()
    turn.cancel()
    await asyncio.wait([turn])
    assert stopped.is_set()
    assert (await session.messages())[-1].text.startswith("interrupted")
    with pytest.raises(ConfigurationError, match="cannot pause"):
        Agent(ScriptedModel(), tools=[tool(render, needs_approval=True)]).as_tool("a", "b")


RESUMER = """
import sys
from multimodal_kit import Agent, HistoryError, Store, run_sync
from multimodal_kit.testing import ScriptedModel
session = Store(sys.argv[1]).session("chat", user="alice")
try:
    print(run_sync(Agent(ScriptedModel("Here it is.")).resume(session, {sys.argv[2]: "done"})))
except HistoryError:
    print("too late")
"""


async def test_a_late_result_is_taken_once_from_any_process(tmp_path):
    async with Store(tmp_path) as store:
        session = store.session("chat", user="alice")
        agent = Agent(ScriptedModel(asked := call("render", scene="sea")), tools=[render])
        reply = await agent.run("Render it", session=session)
        assert (reply.finish_reason, reply.pending) == ("deferred", [asked])
        assert await session.deferred() == {asked.id: (asked, f"job-sea-{asked.id}")}
        command = [sys.executable, "-c", RESUMER, tmp_path, asked.id]
        workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
        assert sorted(w.communicate()[0] for w in workers) == ["Here it is.\n", "too late\n"]
        assert [m.text for m in await session.messages()][2:] == ["done", "Here it is."]


async def test_results_and_decisions_come_in_any_order(session):
    seen = []
    calls = [*(call("render", scene=s, source=FIRST) for s in "abc"), call("pay")]
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    model = ScriptedModel(calls, "All done.")
    agent = Agent(model, tools=[render, pay], hooks=[seen.append], max_tool_output=100)
    assert (await agent.run("Go", picture(), session=session)).finish_reason == "approval"
    with pytest.raises(HistoryError):
        await agent.resume(session, {calls[0].id: "made up"}, approvals_only=True)
    with pytest.raises(ToolError, match="over the limit"):
        await agent.resume(session, {calls[0].id: "x" * 101})
    reply = await agent.resume(session, {calls[1].id: picture("blue")})
    assert [(a.key, a.parents) for a in reply.assets] == [("gen_v1_render", (FIRST,))]
    reply = await agent.resume(session, {calls[3].id: True, calls[2].id: ToolError("It crashed.")})
    assert (reply.finish_reason, reply.pending) == ("deferred", calls[:1])
    assert (await agent.resume(session, {calls[0].id: False})).text == "All done."
    results = [m.tool_results[0] for m in model.requests[-1].messages[-3:]]
    assert [(r.text, r.is_error) for r in results] == [
        ("It crashed.", True),
        ("paid", False),
        ("false", False),
    ]
    assert sum(isinstance(event, AfterTool) for event in seen) == 5


async def test_what_must_follow_a_deferred_call_waits_for_it(session):
    calls, sent = [call("render", scene="a"), call("send")], []
    send = tool(lambda: sent.append(1), name="send", sequential=True, needs_approval=True)
    agent = Agent(ScriptedModel(calls, "Sent."), tools=[render, send])
    assert (await agent.run("Go", session=session)).pending == calls[:1]
    assert (await agent.resume(session, {calls[0].id: "ready"})).pending == calls[1:]
    assert ((await agent.resume(session, {calls[1].id: True})).text, sent) == ("Sent.", [1])


async def test_a_new_turn_interrupts_a_deferred_call(session):
    agent = Agent(model := ScriptedModel(asked := call("render", scene="a"), "ok"), tools=[render])
    for _ in range(2):
        assert (await agent.run("Go", session=session, idempotency_key="k")).pending == [asked]
    await agent.run("Never mind", session=session)
    assert "interrupted" in text_of(model.requests[-1])
    with pytest.raises(HistoryError):
        await agent.resume(session, {asked.id: "late"})


async def test_a_model_whose_answer_comes_later_is_asked_again(session):
    agent = Agent([ScriptedModel(Deferred("batch"), "Now."), ScriptedModel()])
    replies = [await agent.run("Hi", session=session, idempotency_key="k") for _ in range(2)]
    assert [reply.finish_reason for reply in replies] == ["deferred", "stop"]
    assert [message.text for message in await session.messages()] == ["Hi", "Now."]


def test_sync_code_streams_resumes_and_reads(session):
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    agent = Agent(ScriptedModel(call("pay"), "It is paid.", "One two three"), tools=[pay])
    with agent.stream("Pay", session=session) as events:
        assert isinstance([*events][-1], TurnEnd)
    resumed = agent.resume_stream(session, {events.reply.pending[0].id: True})
    assert "".join(e.text for e in resumed if isinstance(e, TextDelta)) == "It is paid."
    with agent.stream("Count", session=session) as events:
        next(event for event in events if isinstance(event, TextDelta))
    last = run_sync(session.messages())[-1]
    assert (last.text, last.interrupted, run_sync(session.info()).busy) == ("One", True, False)


def test_a_sync_stream_is_aborted_from_another_thread():
    async def stall(request):
        threading.Thread(target=events.abort).start()
        await asyncio.Event().wait()

    with Agent(ScriptedModel(stall)).stream("Hi") as events:
        assert [*events][-1].finish_reason == "abort"


async def test_sync_hooks_and_instructions_run_off_the_loop():
    threads = []

    def note(event):
        threads.append(threading.current_thread())
        return "Be brief."

    await Agent(ScriptedModel("ok"), hooks=[note], instructions=note).run("Hi")
    assert (len(threads), threading.current_thread() in threads) == (4, False)


async def test_a_job_that_ends_before_its_turn_has_paused_waits_for_it(session):
    jobs = []

    async def quick(run: RunContext) -> str:
        jobs.append(asyncio.create_task(agent.resume(run.session, {run.call_id: "ready"})))
        await asyncio.sleep(0)
        raise Deferred()

    agent = Agent(ScriptedModel(call("quick"), "Here it is."), tools=[quick])
    assert (await agent.run("Go", session=session)).finish_reason == "deferred"
    assert (await jobs[0]).text == "Here it is."
    assert [m.text for m in await session.messages()][2:] == ["ready", "Here it is."]


async def test_a_mistaken_resume_leaves_the_call_waiting(session):
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    agent = Agent(ScriptedModel(asked := call("pay"), "Paid."), tools=[pay])
    await agent.run("Go", session=session)
    for decision in 1, None, {"approved": True}:
        with pytest.raises(TypeError, match="True, False or"):
            await agent.resume(session, {asked.id: decision})
    with pytest.raises(ConfigurationError, match="no tool 'pay'"):
        await agent.with_options(tools=[]).resume(session, {asked.id: True})
    await agent.resume(session, {asked.id: True})
    assert [m.text for m in await session.messages()][2:] == ["paid", "Paid."]


@pytest.mark.parametrize(("kind", "answer"), [(str, 'Say "hi".\nTwice.'), (list[str], '["a"]')])
async def test_a_sub_agents_answer_reaches_its_caller_as_it_is(kind, answer):
    helper = Agent(ScriptedModel(answer), output_type=kind).as_tool("helper", "Helps.")
    model = ScriptedModel(call("helper", prompt="Go"), "Done.")
    await Agent(model, tools=[helper]).run("Go")
    assert last_result(model.requests[1]).text == answer


async def test_what_a_sub_agent_made_outlives_its_failure():
    inner = ScriptedModel(call("tint", image=FIRST), RuntimeError("It broke."))
    helper = Agent(inner, tools=[tint]).as_tool("helper", "Helps.")
    model = ScriptedModel(call("helper", prompt="Go"), "Half done.")
    reply = await Agent(model, tools=[helper]).run("Go", picture())
    result = last_result(model.requests[1])
    assert [asset.key for asset in reply.assets] == ["gen_v1_tint"]
    assert (result.is_error, "gen_v1_tint. RuntimeError: It broke." in result.text) == (True, True)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_agent_that_would_wait_ends_the_turn_and_loses_nothing(session, depth):
    calls = [call("tint", image=FIRST), call("render", scene="sea")]
    agent = Agent(ScriptedModel(calls), tools=[tint, render])
    for _ in range(depth):
        model = ScriptedModel(call("helper", prompt="Go"), "Sorry.")
        agent = Agent(model, tools=[agent.as_tool("helper", "Helps.")])
    with pytest.raises(ConfigurationError, match="cannot pause, and 'render'") as raised:
        await agent.run("Go", picture(), session=session)
    assert [job.token for job in raised.value.__cause__.exceptions] == [f"job-sea-{calls[1].id}"]
    told = (await session.messages())[-1].text
    assert ("gen_v1_tint" in told, "job-sea" in told) == (True, False)
    assert (await agent.run(session=session)).text == "Sorry."


@pytest.mark.parametrize("wrong", [{"hooks": print}, {"hooks": ["meter"]}, {"instructions": ["a"]}])
def test_hooks_and_instructions_of_the_wrong_kind_are_named(wrong):
    with pytest.raises(ConfigurationError, match=f"{next(iter(wrong))}= takes"):
        Agent(ScriptedModel(), **wrong)


def test_run_sync_refuses_a_function_that_was_not_called():
    with pytest.raises(TypeError, match="Call the async function"):
        run_sync(Store().session("chat", user="alice").messages)


async def test_a_late_result_or_a_retry_does_not_bring_a_deleted_session_back(session):
    agent = Agent(ScriptedModel(asked := call("render", scene="a")), tools=[render])
    await agent.run("Go", session=session, max_cost=1)
    await session.delete()
    for late in agent.resume(session, {asked.id: picture()}), agent.run(session=session):
        with pytest.raises(HistoryError, match="may have been deleted"):
            await late
    assert not (await session.store.maintenance.sessions()).items


async def test_absurd_usage_is_listed_as_unknown(session):
    usage = Usage(input_tokens=2**63, output_tokens=1, cost=Decimal("1e30"))
    model = ScriptedModel(GenerateResponse(Message.assistant("Hi."), usage=usage))
    await Agent(model).run("Go", session=session)
    row = await session.info()
    assert (row.input_tokens, row.output_tokens, row.cost) == (None, 1, None)
