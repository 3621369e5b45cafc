"""Requests are parsed by the vendors' own types, and answers are written by them."""

import asyncio
import io
import json
from decimal import Decimal
from itertools import count

import httpx
import pytest
from azure.ai.documentintelligence import models as azure
from google.cloud import documentai, videointelligence, vision
from PIL import Image

from multimodal_kit import (
    Agent,
    Attachment,
    AuthenticationError,
    Capabilities,
    ConfigurationError,
    MediaLimitError,
    MediaRejectedError,
    ProviderError,
)
from multimodal_kit.adapters import AzureRead, CloudVision, DocumentAI, VideoIntelligence
from multimodal_kit.testing import ScriptedModel
from tests.images.services import phone_photo
from tests.pictures import picture, text_of

IMAGE = Attachment(picture(size=(200, 100)), "image/png")
VIDEO = Attachment(b"frames", "video/mp4", duration=61)
PROCESSOR = "projects/p/locations/eu/processors/abc"
JOB = "projects/1/locations/us-east1/operations/2"
AZURE = "https://mine.cognitiveservices.azure.com"
RESULT = "/documentintelligence/documentModels/prebuilt-read/analyzeResults/r1"


def playing(*steps):
    """The requests that were seen, and the settings for an adapter."""
    seen, steps = [], list(steps)

    async def handle(request):
        seen.append(request)
        step = steps.pop(0)
        step = await step() if callable(step) else step
        return step if isinstance(step, httpx.Response) else httpx.Response(200, json=step)

    client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    return seen, {"http_client": client, "poll_interval": 0}


def wire(kind, **fields):
    """As Google's servers write it, with no zeros."""
    options = {"use_integers_for_enums": False, "always_print_fields_with_no_presence": False}
    return json.loads(kind.to_json(kind(**fields), **options))


def vertices(left, top, right, bottom):
    return [
        {"x": x, "y": y} for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))
    ]


def word(text, box, then=None, confidence=0.9):
    symbols = [{"text": letter} for letter in text]
    if then:
        symbols[-1]["property"] = {"detected_break": {"type_": then}}
    return {
        "symbols": symbols,
        "confidence": confidence,
        "bounding_box": {"vertices": vertices(*box)},
    }


def vision_answer():
    words = [
        word("Total", (0, 0, 50, 20), "SPACE", 1),
        word("12", (60, 0, 100, 25), "EOL_SURE_SPACE", 0.5),
        word("谢", (0, 50, 20, 70)),
        word("谢", (20, 50, 210, 70), "LINE_BREAK"),
    ]
    page = {"width": 200, "height": 100, "blocks": [{"paragraphs": [{"words": words}]}]}
    page["property"] = {"detected_languages": [{"language_code": "en", "confidence": 0.7}]}
    result = {
        "full_text_annotation": {"pages": [page]},
        "label_annotations": [{"description": "Receipt", "score": 0.5}],
        "safe_search_annotation": {"adult": "VERY_UNLIKELY"},
    }
    return wire(vision.BatchAnnotateImagesResponse, responses=[result])


async def test_cloud_vision_gives_lines_labels_and_safety():
    seen, settings = playing(vision_answer())
    engine = CloudVision(labels=True, safe_search=True, languages=["zh"], api_key="k", **settings)
    reading = await engine.read(IMAGE)
    (request,) = vision.BatchAnnotateImagesRequest.from_json(seen[0].content).requests
    assert (len(request.features), request.image_context.language_hints) == (3, ["zh"])
    assert str(seen[0].url) == "https://vision.googleapis.com/v1/images:annotate"
    assert seen[0].headers["x-goog-api-key"] == "k"
    assert (reading.text, reading.language) == ("Total 12\n谢谢", "en")
    assert [line.box for line in reading.segments] == [(0, 0, 0.5, 0.25), (0, 0.5, 1, 0.7)]
    assert reading.segments[0].confidence == 0.75
    assert (reading.labels[0].text, reading.safety) == ("Receipt", {"adult": "VERY_UNLIKELY"})
    assert (reading.usage.total_tokens, reading.usage.cost) == (0, None)
    assert engine.id != CloudVision(api_key="k").id


async def test_a_photo_goes_upright_without_its_position_and_may_hold_no_text():
    seen, settings = playing({"responses": [{}]})
    reading = await CloudVision(api_key="k", **settings).read(
        Attachment(phone_photo(), "image/jpeg")
    )
    (request,) = vision.BatchAnnotateImagesRequest.from_json(seen[0].content).requests
    sent = Image.open(io.BytesIO(request.image.content))
    assert (sent.size, dict(sent.getexif())) == ((300, 400), {})
    assert (reading.text, reading.confidence) == ("", None)


async def test_an_error_under_a_200_is_raised():
    failed = [{"error": {"code": 3, "message": "Bad image data."}}]
    _, settings = playing(wire(vision.BatchAnnotateImagesResponse, responses=failed))
    with pytest.raises(MediaRejectedError, match="Bad image data"):
        await CloudVision(api_key="k", **settings).read(IMAGE)


async def test_a_model_without_vision_is_given_the_reading_and_the_turn_its_cost():
    _, settings = playing(vision_answer())
    model = ScriptedModel("12", capabilities=Capabilities(input_types=frozenset()))
    engine = CloudVision(api_key="k", unit_price=0.0015, **settings)
    reply = await Agent(model, ocr=engine).run("Total?", IMAGE.data)
    assert "Total 12" in text_of(model.requests[0])
    assert reply.usage.cost == Decimal("0.0015")


async def later_token():
    return "the-token"


@pytest.mark.parametrize("token", ["the-token\n", lambda: "the-token", later_token])
async def test_a_token_or_its_function_is_used_and_never_shown(token, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "unused")
    seen, settings = playing(httpx.Response(401, json={"error": {"message": "the-token is old"}}))
    with pytest.raises(AuthenticationError) as caught:
        await CloudVision(token=token, **settings).read(IMAGE)
    assert seen[0].headers["authorization"] == "Bearer the-token"
    assert "x-goog-api-key" not in seen[0].headers
    assert "the-token" not in str(caught.value)


async def test_a_wrong_setup_is_explained(monkeypatch):
    monkeypatch.delenv("GOOGLE_API_KEY", raising=False)
    with pytest.raises(ConfigurationError, match="api_key or token"):
        CloudVision()
    with pytest.raises(ConfigurationError, match="full name"):
        DocumentAI("abc", token="t")
    with pytest.raises(ConfigurationError, match="one line of text"):
        await CloudVision(token=lambda: None, **playing()[1]).read(IMAGE)


async def test_document_ai_reads_the_pages_of_a_pdf():
    def page(number, start, end):
        layout = {
            "text_anchor": {"text_segments": [{"start_index": start, "end_index": end}]},
            "bounding_poly": {"normalized_vertices": vertices(0, 0, 0.5, 0.25)},
            "confidence": 0.5,
        }
        return {"page_number": number, "lines": [{"layout": layout}]}

    document = {"text": "合同 é\nSigned\n", "pages": [page(1, 0, 5), page(2, 5, 12)]}
    seen, settings = playing(wire(documentai.ProcessResponse, document=document))
    engine = DocumentAI(PROCESSOR, token="t", unit_price="0.5", **settings)
    reading = await engine.read(Attachment(b"%PDF-", "application/pdf"))
    request = documentai.ProcessRequest.from_json(seen[0].content)
    assert request.raw_document.content == b"%PDF-"
    for path in request.field_mask.paths:
        holder = documentai.Document.Page if "." in path else documentai.Document
        assert path.removeprefix("pages.") in holder.meta.fields
    assert str(seen[0].url) == f"https://eu-documentai.googleapis.com/v1/{PROCESSOR}:process"
    assert [(line.text, line.page) for line in reading.segments] == [("合同 é", 1), ("Signed", 2)]
    assert (reading.segments[0].box, reading.usage.cost) == ((0, 0, 0.5, 0.25), 1)


def azure_started(host=AZURE):
    return httpx.Response(202, headers={"operation-location": f"{host}{RESULT}?api-version=x"})


def azure_done():
    def placed(kind, content, offset, **more):
        span = azure.DocumentSpan(offset=offset, length=len(content))
        more |= {"spans": [span]} if kind is azure.DocumentLine else {"span": span}
        return kind(content=content, polygon=[0, 0, 4, 0, 4, 1, 0, 1], **more)

    words = [("Total", 0, 1), ("12", 6, 0.5), ("Paid", 9, 0.25)]
    page = azure.DocumentPage(
        page_number=1,
        width=8,
        height=10,
        spans=[],
        words=[placed(azure.DocumentWord, text, at, confidence=c) for text, at, c in words],
        lines=[placed(azure.DocumentLine, "Total 12", 0), placed(azure.DocumentLine, "Paid", 9)],
    )
    result = azure.AnalyzeResult(content="Total 12\nPaid", pages=[page])
    return {"status": "succeeded", "analyzeResult": result.as_dict()}


def azure_read(settings):
    return AzureRead(AZURE, api_version="2024-11-30", api_key="k", **settings)


async def test_azure_submits_waits_and_deletes_at_its_own_address():
    started = azure_started("https://elsewhere.example")
    seen, settings = playing(started, {"status": "running"}, azure_done(), httpx.Response(204))
    reading = await azure_read(settings).read(Attachment(picture(size=(200, 20)), "image/png"))
    source = azure.AnalyzeDocumentRequest(json.loads(seen[0].content)).bytes_source
    assert Image.open(io.BytesIO(source)).size == (200, 50)
    assert [request.method for request in seen] == ["POST", "GET", "GET", "DELETE"]
    assert {str(request.url) for request in seen[1:]} == {f"{AZURE}{RESULT}?api-version=2024-11-30"}
    assert {request.headers["ocp-apim-subscription-key"] for request in seen} == {"k"}
    assert [line.confidence for line in reading.segments] == [0.75, 0.25]
    assert (reading.text, reading.segments[0].box) == ("Total 12\nPaid", (0, 0, 0.5, 0.1))


@pytest.mark.parametrize("total", [2, 3])
async def test_pages_that_azure_did_not_read_are_a_doubt(total):
    first, *rest = [Image.new("L", (60, 60))] * total
    first.save(pdf := io.BytesIO(), "PDF", save_all=True, append_images=rest)
    done = {"status": "succeeded", "analyzeResult": {"pages": [{}, {}]}}
    _, settings = playing(azure_started(), done, httpx.Response(204))
    reading = await azure_read(settings).read(Attachment(pdf.getvalue(), "application/pdf"))
    assert ["only 2 of 3 pages" in doubt for doubt in reading.doubts] == [True] * (total - 2)


async def test_azures_result_is_deleted_after_a_failure_and_after_a_cancel():
    failed = {"status": "failed", "error": {"code": "InvalidContent", "message": "Corrupted."}}
    seen, settings = playing(azure_started(), failed, httpx.Response(204))
    with pytest.raises(ProviderError, match="Corrupted"):
        await azure_read(settings).read(IMAGE)
    assert seen[-1].method == "DELETE"

    async def cancel():
        reading.cancel()
        await asyncio.Event().wait()

    seen, settings = playing(azure_started(), cancel, httpx.Response(204))
    reading = asyncio.create_task(azure_read(settings).read(IMAGE))
    with pytest.raises(asyncio.CancelledError):
        await reading
    assert seen[-1].method == "DELETE"


async def test_a_failed_deletion_is_logged_and_the_reading_kept(caplog):
    _, settings = playing(azure_started(), azure_done(), httpx.Response(403))
    assert (await azure_read(settings).read(IMAGE)).text
    assert "r1" in caplog.text


def test_azures_key_in_the_environment_goes_only_to_its_resource(monkeypatch):
    monkeypatch.setenv("DOCUMENTINTELLIGENCE_ENDPOINT", AZURE)
    monkeypatch.setenv("DOCUMENTINTELLIGENCE_API_KEY", "k")
    assert AzureRead(api_version="v").id == "azure:read/v"
    with pytest.raises(ConfigurationError, match="credential"):
        AzureRead("https://theirs.cognitiveservices.azure.com", api_version="v")


def video_done():
    def during(start, end):
        return {"segment": {"start_time_offset": f"{start}s", "end_time_offset": f"{end}s"}}

    def text(words, start, end):
        frame = {"rotated_bounding_box": {"vertices": vertices(0, 0, 0.5, 0.25)}}
        segment = {**during(start, end), "confidence": 0.5, "frames": [frame]}
        return {"text": words, "segments": [segment]}

    label = {"entity": {"description": "street"}, "segments": [during(0, 3)]}
    frames = [
        {"normalized_bounding_box": {"right": 0.5, "bottom": 0.5}},
        {"normalized_bounding_box": {"left": 0.5, "right": 1, "bottom": 1}, "time_offset": "1.5s"},
    ]
    results = [
        {"text_annotations": [text("END", 2.5, 3), text("START", 0, 1)]},
        {"segment_label_annotations": [label], "shot_label_annotations": [label]},
        {"object_annotations": [{"entity": {"description": "car"}, "frames": frames}]},
    ]
    answer = wire(videointelligence.AnnotateVideoResponse, annotation_results=results)
    return {"name": JOB, "done": True, "response": answer}


async def test_video_intelligence_gives_text_labels_and_tracks_though_a_token_runs_out():
    seen, settings = playing({"name": JOB}, {"name": JOB}, httpx.Response(401), video_done())
    tokens = count()
    engine = VideoIntelligence(token=lambda: f"token-{next(tokens)}", unit_price=1, **settings)
    reading = await engine.analyze(VIDEO)
    request = videointelligence.AnnotateVideoRequest.from_json(seen[0].content)
    assert (request.input_content, len(request.features)) == (b"frames", 3)
    assert (seen[-1].url.path, seen[-1].headers["authorization"]) == (
        f"/v1/{JOB}",
        "Bearer token-2",
    )
    assert (reading.text, reading.segments[1].seconds) == ("START\nEND", (2.5, 3))
    assert [label.text for label in reading.labels] == ["street"]
    assert [(place.text, place.box, place.seconds[0]) for place in reading.tracks[0]] == [
        ("car", (0, 0, 0.5, 0.5), 0),
        ("car", (0.5, 0, 1, 1), 1.5),
    ]
    assert reading.usage.cost == 2


async def test_a_video_that_is_too_large_or_fails_is_an_error():
    failed = {"done": True, "error": {"code": 3, "message": "Unsupported codec."}}
    seen, settings = playing({"name": JOB}, failed)
    engine = VideoIntelligence(api_key="k", **settings)
    with pytest.raises(ProviderError, match="Unsupported codec"):
        await engine.analyze(VIDEO)
    engine.max_file_bytes = 5
    with pytest.raises(MediaLimitError, match="max_file_bytes"):
        await engine.analyze(VIDEO)
    assert len(seen) == 2


async def test_what_was_read_beside_an_error_or_a_warning_is_kept_with_a_doubt():
    error = {"code": 13, "message": "No labels."}
    image, video, page = vision_answer(), video_done(), azure_done()
    image["responses"][0]["error"] = error
    video["response"]["annotationResults"][1] = {"error": error}
    warning = azure.DocumentIntelligenceWarning(code="Partial", message="No labels.")
    page["analyzeResult"]["warnings"] = [warning.as_dict()]
    _, settings = playing(image, {"name": JOB}, video, azure_started(), page, httpx.Response(204))
    readings = [
        await CloudVision(api_key="k", **settings).read(IMAGE),
        await VideoIntelligence(api_key="k", **settings).analyze(VIDEO),
        await azure_read(settings).read(IMAGE),
    ]
    assert [reading.text[:5] for reading in readings] == ["Total", "START", "Total"]
    assert [[doubt[-10:] for doubt in each.doubts] for each in readings] == [["No labels."]] * 3


async def test_a_video_whose_every_feature_failed_is_an_error():
    results = [{"error": {"code": 3, "message": "Unsupported codec."}}]
    _, settings = playing({"name": JOB}, {"done": True, "response": {"annotationResults": results}})
    with pytest.raises(ProviderError, match="Unsupported codec"):
        await VideoIntelligence(api_key="k", **settings).analyze(VIDEO)
