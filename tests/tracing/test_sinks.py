import asyncio
import hashlib
import json
import logging
import random
import subprocess
import sys
from decimal import Decimal

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode, get_current_span
from PIL import Image
from starlette.responses import Response
from starlette.routing import request_response

from multimodal_kit import (
    Agent,
    Attachment,
    GenerateResponse,
    ImageAsset,
    ImagePart,
    Media,
    Message,
    ModalityRouter,
    ProviderError,
    Store,
)
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.tracing import OpenTelemetry
from tests.interop.hosting import hosted
from tests.media.fixtures import saved
from tests.pictures import picture
from tests.viewer.scenes import MEDIA, UPLOAD, poster, receipt

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Observed:
    def __init__(self, url_signer=None, **options):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = provider.get_tracer("application")
        self.store = Store(sinks=[OpenTelemetry(provider, **options)], url_signer=url_signer)
        self.session = self.store.session("chat", user="alice")

    @property
    def spans(self):
        """The last of each name."""
        return {span.name: span for span in self._exporter.get_finished_spans()}

    @property
    def text(self):
        return "".join(span.to_json() for span in self._exporter.get_finished_spans())


async def test_a_turn_follows_the_conventions_inside_the_applications_trace(monkeypatch):
    monkeypatch.delenv(CAPTURE, raising=False)
    seen = Observed()
    with seen.tracer.start_as_current_span("POST /chat") as outer:
        reply, model = await poster(seen.session)
    spans = seen.spans
    turn, failed, chat = spans["invoke_agent"], spans["chat first"], spans["chat backup"]
    assert turn.parent == outer.get_span_context()
    for name in "chat backup", "execute_tool crop", "route fallback", "route plan":
        assert spans[name].parent == turn.context
    assert turn.attributes["multimodal_kit.trace_id"] == reply.trace_id
    assert turn.attributes["multimodal_kit.cost"] == float(reply.usage.cost)
    assert failed.status.status_code is StatusCode.ERROR
    assert failed.attributes["error.type"] == "RateLimitError"
    assert failed.attributes["http.response.status_code"] == 429
    assert chat.kind is SpanKind.CLIENT
    standard = {key: value for key, value in chat.attributes.items() if key.startswith("gen_ai.")}
    assert standard == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "chat",
        "gen_ai.provider.name": "scripted",
        "gen_ai.request.model": "backup",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": model.requests[-1].estimated_tokens,
        "gen_ai.usage.output_tokens": 40,
    }
    assert set(standard) <= set(filter(None, map(str, vars(gen_ai_attributes).values())))
    original = (MEDIA / "landscape.jpg").read_bytes()
    (given,) = json.loads(spans["execute_tool crop"].attributes["multimodal_kit.media"])
    assert given == {
        "key": UPLOAD,
        "uri": f"asset:{UPLOAD}",
        "mime_type": "image/jpeg",
        "size": len(original),
        "digest": f"sha256:{hashlib.sha256(original).hexdigest()}",
    }
    assert given.items() < json.loads(chat.attributes["multimodal_kit.media"])[0].items()
    for private in "cool", "#10204a", "landscape.jpg", "alice":
        assert private not in seen.text


@pytest.mark.parametrize("asked_by", ["argument", "environment"])
async def test_content_is_sent_when_asked_for_with_media_still_a_reference(asked_by, monkeypatch):
    monkeypatch.setenv(CAPTURE, "SPAN_ONLY" if asked_by == "environment" else "NO_CONTENT")
    seen = Observed(content=True if asked_by == "argument" else None)
    await poster(seen.session)
    chat = seen.spans["chat backup"].attributes
    user, asking, result, *_ = json.loads(chat["gen_ai.input.messages"])
    assert user["parts"][0] == {"type": "text", "content": "Make a cool-toned poster of this."}
    assert {"type": "uri", "modality": "image", "uri": f"asset:{UPLOAD}"}.items() < user["parts"][
        -1
    ].items()
    assert asking["parts"][0]["id"] == result["parts"][0]["id"]
    assert result["parts"][0]["response"][-1]["uri"] == "asset:gen_v1_crop"
    assert json.loads(chat["gen_ai.output.messages"])[0]["finish_reason"] == "stop"
    assert "#10204a" in seen.spans["execute_tool duotone"].attributes["gen_ai.tool.call.arguments"]


async def test_a_referenced_file_and_a_models_own_picture_are_located():
    seen, made = Observed(), picture("blue")
    drawn = GenerateResponse(
        Message.assistant(ImagePart(key="new")), {"new": Attachment(made, "image/png")}
    )
    logo = Media.reference(MEDIA / "logo.png")
    reply = await Agent(ScriptedModel(drawn)).run("Redraw", logo, session=seen.session)
    chat = seen.spans["chat model"].attributes
    assert json.loads(chat["multimodal_kit.media"])[0]["uri"] == str(MEDIA / "logo.png")
    (output,) = json.loads(chat["multimodal_kit.output_media"])
    assert output["digest"] == f"sha256:{reply.assets[0].digest}"


async def test_a_tools_own_spans_go_under_it_and_a_streams_consumer_keeps_its_own():
    seen = Observed()

    def look_up() -> str:
        """Ask a database."""
        with seen.tracer.start_as_current_span("SELECT"):
            return "found"

    agent = Agent(ScriptedModel(call("look_up"), "Found it."), tools=[look_up])
    with seen.tracer.start_as_current_span("consumer") as outer:
        async with agent.stream("Go", session=seen.session) as events:
            assert {get_current_span() async for _ in events} == {outer}
    assert seen.spans["SELECT"].parent == seen.spans["execute_tool look_up"].context


async def test_a_cancelled_turn_ends_every_span(caplog):
    seen, running = Observed(), asyncio.Event()

    async def wait() -> str:
        """Never finish."""
        running.set()
        await asyncio.Event().wait()

    agent = Agent(ScriptedModel(call("wait")), tools=[wait])
    turn = asyncio.create_task(agent.run("Go", session=seen.session))
    await running.wait()
    turn.cancel()
    await asyncio.wait([turn])
    statuses = {name: span.attributes["multimodal_kit.status"] for name, span in seen.spans.items()}
    assert statuses == {
        "chat model": "ok",
        "execute_tool wait": "cancelled",
        "invoke_agent": "cancelled",
    }
    assert not caplog.records


@pytest.mark.parametrize("content", [False, True])
async def test_a_turn_with_a_10_mb_image_reaches_a_receiver_in_under_20_kb(content):
    noise = saved(Image.frombytes("RGB", (2000, 1700), random.Random(0).randbytes(10_200_000)))
    bodies = []

    async def receive(request):
        bodies.append(await request.body())
        return Response(media_type="application/x-protobuf")

    async with hosted(lambda url: request_response(receive)) as url:
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces")))
        store = Store(sinks=[OpenTelemetry(provider, content=content)])
        await Agent(ScriptedModel("Noise."), store=store).run("What is this?", noise)
        await asyncio.to_thread(provider.shutdown)
    batches = map(ExportTraceServiceRequest.FromString, bodies)
    spans = [span for batch in batches for span in batch.resource_spans[0].scope_spans[0].spans]
    assert [span.name for span in spans] == ["chat model", "invoke_agent"]
    assert hashlib.sha256(noise).hexdigest() in str(spans[0])
    print(f"{len(noise):,} bytes in, {sum(map(len, bodies)):,} exported")
    assert len(noise) > 10_000_000
    assert sum(map(len, bodies)) < 20_000


async def test_a_lent_address_reaches_no_sink_and_no_log(caplog):
    caplog.set_level(logging.INFO, "multimodal_kit")
    seen = Observed(lambda asset, seconds: "https://files.test/grant-1234/photo", content=True)

    async def publish(image: ImageAsset) -> str:
        """Hand a picture to a service."""
        raise OSError(f"could not fetch {await image.signed_url()}")

    agent = Agent(ScriptedModel(call("publish", image=UPLOAD), "It failed."), tools=[publish])
    await agent.run("Publish", picture(), session=seen.session)
    for text in seen.text, caplog.text:
        assert f"could not fetch asset:{UPLOAD}" in text
        assert "grant-1234" not in text


async def test_a_broken_sink_does_not_break_the_turn(caplog):
    class Broken:
        def started(self, span):
            raise RuntimeError("full")

        finished = started

    reply = await Agent(ScriptedModel("Fine."), store=Store(sinks=[Broken()])).run("Hi")
    assert reply.text == "Fine."
    assert "A span sink failed" in caplog.text


async def test_enabling_the_logger_gives_a_record_for_each_step(caplog):
    session = Store(traces=False).session("chat", user="alice")
    await poster(session)
    assert not caplog.records

    caplog.set_level(logging.INFO, "multimodal_kit")
    await session.append(Message.user("Outside any turn"), Message.assistant("So not logged."))
    reply, _ = await poster(Store().session("chat", user="alice"))
    assert {record.request_id for record in caplog.records} == {reply.trace_id}
    plan, failed, fallback, *_, turn = caplog.records
    assert (plan.span_name, plan.attributes["chosen"]) == ("plan", "scripted:first")
    assert (failed.status, failed.attributes["status_code"]) == ("error", 429)
    assert "Too many requests" in fallback.attributes["reason"]
    assert Decimal(turn.attributes["usage"]["cost"]) == reply.usage.cost
    assert f'cost="0.0126" request_id="{reply.trace_id}"' in turn.getMessage()
    assert "cool" not in json.dumps([record.attributes for record in caplog.records])

    await receipt(Store().session("bills", user="bob"))
    (arbitration,) = [record for record in caplog.records if record.span_name == "arbitration"]
    assert len(arbitration.attributes["candidates"]) == 2


async def test_a_record_is_one_line_with_the_applications_request_id(caplog):
    caplog.set_level(logging.INFO, "multimodal_kit")
    with pytest.raises(ProviderError):
        await Agent(ScriptedModel(ProviderError("one\ntwo"))).run("Hi", request_id="req-7")
    assert [(r.request_id, "\n" in r.getMessage()) for r in caplog.records] == [
        ("req-7", False)
    ] * 2


def test_an_unobserved_turn_imports_nothing_for_it():
    program = (
        "import sys, multimodal_kit.testing as t, multimodal_kit as mk\n"
        "mk.Agent(t.ScriptedModel('Hi')).run_sync('Hi')\n"
        "print([m for m in sys.modules if 'opentelemetry' in m or m.endswith(('.logs', '.notebook'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


async def test_a_step_that_used_nothing_is_logged(caplog):
    caplog.set_level(logging.INFO, "multimodal_kit")
    router = ModalityRouter(
        ScriptedModel(), intents={"chat": ScriptedModel("Hello.")}, classifier=lambda text: "chat"
    )
    assert (await Agent(router).run("Hi")).text == "Hello."
    assert 'route "intent" ok' in caplog.text


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("tool_calls", "tool_call"),
        ("length", "length"),
        ("refusal", "content_filter"),
        ("unknown", "error"),
    ],
)
async def test_the_response_id_and_finish_reason_are_those_of_the_conventions(ours, theirs):
    seen = Observed(content=True)
    ids = {"provider_request_id": "req_1", "provider_response_id": "chatcmpl-1"}
    answer = GenerateResponse(Message.assistant("Well"), finish_reason=ours, **ids)
    reply = await Agent(ScriptedModel(answer)).run("Hello", session=seen.session)
    chat = seen.spans["chat model"].attributes
    assert chat["gen_ai.response.id"] == "chatcmpl-1"
    assert chat["multimodal_kit.provider_request_id"] == "req_1"
    assert chat["gen_ai.response.finish_reasons"] == (theirs,)
    assert json.loads(chat["gen_ai.output.messages"])[0]["finish_reason"] == theirs
    failed = ours == "unknown"
    assert [span.status.is_ok for span in seen.spans.values()] == [not failed] * 2
    listed = (await seen.store.traces.summaries(status="error")).items
    assert [summary.id for summary in listed] == [reply.trace_id] * failed
