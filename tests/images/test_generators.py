import json
import random
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pytest
from PIL import Image

from multimodal_kit import (
    Attachment,
    ConfigurationError,
    ContentFilterError,
    MediaError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.adapters import Jimeng, Price, Seedream
from multimodal_kit.adapters.images.volcengine import VolcengineSigner
from tests.images.services import SERVICES, Ark, Gemini, OpenAI, Visual, phone_photo, saved
from tests.net.server import serving, status
from tests.pictures import picture

every_service = pytest.mark.parametrize("kind", SERVICES)


def file(data):
    return Attachment(data, "image/png")


@every_service
async def test_an_image_comes_back_with_its_type_size_and_usage(kind):
    service = kind()
    made = await service.generator.generate_image("一只猫")
    (image,) = made.media
    assert (image.data, image.mime_type, image.width) == (service.made[0], "image/png", 64)
    assert service.prompt == "一只猫"
    assert made.usage.output_images == 1
    assert made.usage.total_tokens == {OpenAI: 1040, Gemini: 1300}.get(kind, 0)


async def test_cost_is_by_list_price_or_the_users_and_otherwise_unknown():
    async def cost(service):
        return (await service.generator.generate_image("x")).usage.cost

    assert await cost(Gemini()) == Decimal("0.038703")
    assert await cost(OpenAI(price=Price(input=5, output=40))) == Decimal("0.0402")
    assert await cost(Visual(price=Price(image="0.03"))) == Decimal("0.03")
    assert await cost(Ark()) is None


@every_service
async def test_inputs_go_upright_and_without_metadata(kind):
    service = kind()
    images = [file(phone_photo()), file(picture(format="BMP"))]
    await service.generator.generate_image("x", images=images)
    photo, reference = service.images
    assert (photo.size, photo.format, reference.format) == ((300, 400), "JPEG", "PNG")
    assert photo.getpixel((150, 50))[0] > 200
    assert not photo.getexif()


async def test_inputs_are_brought_within_the_services_limits():
    service = Visual()
    service.generator.input_limits = replace(service.generator.input_limits, max_bytes=100_000)
    noise = Image.frombytes("RGB", (500, 500), random.Random(1).randbytes(750_000))
    images = [file(picture(size=(5000, 100))), file(saved(noise))]
    await service.generator.generate_image("x", images=images)
    assert service.images[0].size == (4096, 1366)
    assert len(service.files[1]) <= 75_000


async def test_transparency_is_kept_only_for_a_service_that_respects_it():
    logo = Image.new("RGBA", (40, 40))
    logo.paste("black", (10, 10, 30, 30))
    for service, corner in ((OpenAI(), (0, 0, 0, 0)), (Ark(), (255, 255, 255, 255))):
        await service.generator.generate_image("x", images=[file(saved(logo))])
        assert service.images[0].convert("RGBA").getpixel((0, 0)) == corner


@pytest.mark.parametrize("kind", [Gemini, Ark, Visual])
async def test_a_service_without_masks_gets_one_as_a_picture_and_is_told_so(kind):
    service, mask = kind(), Image.new("RGBA", (32, 24), "black")
    mask.paste((0, 0, 0, 0), (0, 0, 16, 24))
    await service.generator.generate_image("x", images=[file(picture())], mask=file(saved(mask)))
    assert service.images[1].size == (64, 48)
    assert service.images[1].convert("L").getbbox() == (0, 0, 32, 48)
    assert "mask is white" in service.prompt


async def test_an_aspect_ratio_is_sent_in_each_services_terms():
    openai, gemini, ark, visual = services = [kind() for kind in SERVICES]
    for service in services:
        await service.generator.generate_image("x", aspect_ratio="1920x1080")
    assert openai.body["size"] == "1824x1024"
    assert gemini.body["generationConfig"]["imageConfig"] == {"aspectRatio": "16:9"}
    assert ark.body["size"] == "2736x1536"
    assert (visual.body["width"], visual.body["height"]) == (2736, 1536)


async def test_openai_is_asked_not_to_keep_an_edit():
    service = OpenAI(options={"quality": "low"})
    await service.generator.generate_image("x", images=[file(picture())])
    assert (service.body["store"], service.body["quality"]) == ("false", "low")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"aspect_ratio": "wide"}, "like '16:9'"),
        ({"aspect_ratio": "1:0"}, "like '16:9'"),
        ({"aspect_ratio": "4:1"}, "3:1"),
        ({"images": [file(picture())] * 17}, "16 images at most"),
        ({"images": [file(b"plain words")]}, "(?i)image"),
        ({"mask": file(picture())}, "needs an image"),
    ],
)
async def test_a_bad_request_is_refused_before_it_is_paid_for(arguments, words):
    service = OpenAI()
    with pytest.raises((ConfigurationError, MediaError), match=words):
        await service.generator.generate_image("x", **arguments)
    assert not service.requests


@every_service
@pytest.mark.parametrize("step", [httpx.ReadTimeout("late"), httpx.Response(504)])
async def test_a_timeout_is_not_repeated_and_counts_as_perhaps_billed(kind, step):
    service = kind(step)
    with pytest.raises(ProviderError) as caught:
        await service.generator.generate_image("x")
    assert len(service.requests) == 1
    assert not caught.value.retryable
    assert (caught.value.usage.estimated_calls, caught.value.usage.cost) == (1, None)


@every_service
async def test_a_rate_limit_is_waited_out(kind):
    service = kind(httpx.Response(429, headers={"retry-after-ms": "1"}))
    assert (await service.generator.generate_image("x")).media


@pytest.mark.parametrize(
    ("kind", "code", "body"),
    [
        (OpenAI, 400, {"error": {"code": "moderation_blocked", "message": "No."}}),
        (Ark, 200, {"data": [{"error": {"code": "OutputImageSensitiveContentDetected"}}]}),
        (Visual, 400, {"code": 50411, "message": "Pre Img Risk Not Pass"}),
        (Visual, 200, {"code": 50412, "message": "Text Risk Not Pass", "data": None}),
        (Gemini, 200, {"promptFeedback": {"blockReason": "SAFETY"}}),
    ],
)
async def test_moderation_has_its_own_error(kind, code, body):
    with pytest.raises(ContentFilterError) as caught:
        await kind(httpx.Response(code, json=body)).generator.generate_image("x")
    assert caught.value.usage is None


async def test_words_in_place_of_an_image_are_an_error_that_was_billed():
    candidate = {"content": {"parts": [{"text": "Which cat?"}]}, "finishReason": "STOP"}
    body = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 9}}
    with pytest.raises(ProviderError, match="Which cat") as caught:
        await Gemini(httpx.Response(200, json=body)).generator.generate_image("x")
    assert caught.value.usage.input_tokens == 9
    assert caught.value.usage.cost > 0


async def test_a_recorded_gemini_answer_decodes(shared):
    body = (shared / "recorded/gemini/google-text-and-image-output.json").read_bytes()
    made = await Gemini(httpx.Response(200, content=body)).generator.generate_image("x")
    assert made.text
    assert made.media[0].width
    assert made.usage.output_image_tokens


def links_to(server):
    return status(200, json.dumps({"data": [{"url": f"{server.url}/a.png?sig=SECRET"}]}).encode())


async def test_a_result_url_is_copied_at_once_without_the_key():
    with serving() as server:
        server.steps += [links_to(server), status(503), status(200, picture())]
        async with Seedream("m", base_url=server.url, api_key="key", allow_private=True) as ark:
            made = await ark.generate_image("x")
    assert made.media[0].data == picture()
    assert ["authorization" in headers for _, headers, _ in server.seen] == [True, False, False]


async def test_a_result_at_a_private_address_is_refused_but_still_billed():
    with serving() as server:
        server.steps.append(links_to(server))
        ark = Seedream("m", base_url=server.url, price=Price(image=1), max_retries=0)
        with pytest.raises(ProviderError, match="private") as caught:
            await ark.generate_image("x")
        await ark.aclose()
    assert len(server.seen) == 1
    assert caught.value.usage.cost == 1
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("host", "action", "body", "signature"),
    [  # from SignerV4.sign in volcengine 1.0.229
        (
            "visual.volcengineapi.com",
            "CVSync2AsyncSubmitTask",
            '{"prompt":"一只猫"}',
            "f81b8b6521d1145a38fcdb884b0261c565dce80c65f6a0ca86ff7c6a646fadb5",
        ),
        (
            "proxy.example:8443",
            "CVSync2AsyncGetResult",
            '{"task_id":"7"}',
            "5bf3554cdb24f1f75f802b496cc2a086d6b22468567a8e90ea7acd22c875dfe9",
        ),
    ],
)
def test_signatures_equal_the_reference_signers(host, action, body, signature):
    url, now = f"https://{host}/?Action={action}&Version=2022-08-31", datetime(2027, 1, 2, 3, 4, 5)
    assert VolcengineSigner("AKTEST", "c2VjcmV0").headers(url, body.encode(), now)[
        "authorization"
    ] == (
        "HMAC-SHA256 Credential=AKTEST/20270102/cn-north-1/cv/request, "
        f"SignedHeaders=content-type;host;x-content-sha256;x-date, Signature={signature}"
    )


async def test_jimeng_signs_each_request_as_it_is_sent():
    service = Visual()
    await service.generator.generate_image("x", images=[file(picture())])
    assert len(service.requests) == 4
    for request in service.requests:
        now = datetime.strptime(request.headers["x-date"], "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
        expected = VolcengineSigner("AKTEST", "c2VjcmV0").headers(
            str(request.url), request.content, now
        )
        assert expected.items() <= dict(request.headers).items()


async def test_a_jimeng_task_is_not_started_again_when_asking_after_it_fails():
    service = Visual(None, httpx.ReadTimeout("late"), max_retries=0, price=Price(image=2))
    with pytest.raises(ProviderTimeoutError) as caught:
        await service.generator.generate_image("x")
    assert (caught.value.retryable, caught.value.usage.cost) == (False, 2)


@pytest.mark.parametrize("pixels", [1024**2, 1500**2, 4096**2])
async def test_jimeng_is_asked_only_for_sizes_that_it_makes(pixels):
    service = Visual(options={"size": pixels})
    for across, down in [(1, 1), (16, 9), (3, 4), (21, 9), (3, 1), (1, 3)]:
        await service.generator.generate_image("x", aspect_ratio=f"{across}:{down}")
        width, height = service.body["width"], service.body["height"]
        assert 1024**2 <= width * height <= 4096**2
        assert max(width, height) <= 3 * min(width, height)
        assert width / height == pytest.approx(across / down, rel=0.02)


async def test_a_refusal_by_volcengines_gateway_gives_its_reason_and_costs_nothing():
    body = {"ResponseMetadata": {"Error": {"Code": "InvalidTimestamp", "Message": "Expired."}}}
    with pytest.raises(ProviderError, match=r"InvalidTimestamp.*Expired") as caught:
        await Visual(httpx.Response(200, json=body)).generator.generate_image("x")
    assert caught.value.usage is None


def test_jimeng_reads_its_keys_only_for_its_own_address(monkeypatch):
    monkeypatch.setenv("VOLC_ACCESSKEY", "AK")
    monkeypatch.setenv("VOLC_SECRETKEY", "SK")
    assert repr(Jimeng()) == "Jimeng('jimeng:jimeng_t2i_v40')"
    with pytest.raises(ConfigurationError, match="key pair"):
        Jimeng(base_url="https://proxy.example")
