import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from PIL import Image

from multimodal_kit import Store
from multimodal_kit.adapters import LocalModel
from multimodal_kit.errors import ConfigurationError, ContextOverflowError, UnsupportedMediaError
from multimodal_kit.events import TextDelta
from multimodal_kit.messages import GenerateRequest, ImagePart, Message, ModelSettings
from tests.local.models import TEXT, sample

pytestmark = pytest.mark.model
CAPITAL = GenerateRequest(
    [Message.user("What is the capital of France?")], settings=ModelSettings(max_output_tokens=10)
)
SCRIPT = f"""
import asyncio
from multimodal_kit.adapters import LocalModel
from multimodal_kit.messages import GenerateRequest, Message, ModelSettings

model = LocalModel({TEXT!r}, threads=1)

async def ask(question, tokens):
    settings = ModelSettings(max_output_tokens=tokens)
    reply = await model.generate(GenerateRequest([Message.user(question)], settings=settings))
    print(model.base_url, reply.message.text, flush=True)

asyncio.run(ask("What is the capital of France?", 8))
"""


def listens(base_url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(base_url).port)) == 0


async def test_a_picture_stays_in_view_twenty_pictures_later(default_model):
    async with Store() as store:
        session = store.session("album", user="ada")
        for shade in range(21):
            picture = await session.assets.add(Image.new("RGB", (64, 48), (shade, 0, 0)))
            await session.append(Message.user("Look.", picture), Message.assistant("I see."))
        await session.append(Message.user("What was the first picture?"))
        request = await session.prepare(default_model)
    assert len(request.media) == 21


async def test_the_receipts_total_streams_and_a_follow_up_still_sees_it(default_model):
    label = '[image user_upload_001 900x1200 shown at 384x512, file "receipt.jpg"]'
    messages = [Message.user("What is the total?", label, ImagePart(key="user_upload_001"))]
    media = {"user_upload_001": sample("receipt.jpg")}
    *deltas, end = [event async for event in default_model.stream(GenerateRequest(messages, media))]
    response = end.response
    assert "36.72" in response.message.text
    assert "".join(delta.text for delta in deltas) == response.message.text
    assert response.message.text == response.message.text.lstrip()
    assert response.model == "local:HuggingFaceTB/SmolVLM-500M-Instruct"
    assert (response.usage.cost, response.usage.input_images) == (0, 1)

    messages += [response.message, Message.user("What is the shop called?")]
    follow_up = await default_model.generate(GenerateRequest(messages, media))
    assert "fernhill" in follow_up.message.text.lower()
    assert follow_up.usage.cached_tokens > 100


async def test_capabilities_follow_the_model(vision_model, text_model):
    await asyncio.gather(vision_model.start(), vision_model.start(), text_model.start())
    assert vision_model.capabilities.vision
    assert not vision_model.capabilities.reads_small_print
    assert not vision_model.capabilities.builtin_tools
    assert vision_model.capabilities.image_tokens.fit((1200, 1600)) == (384, 512)
    assert not text_model.capabilities.vision


async def test_a_text_model_refuses_a_picture(text_model):
    request = GenerateRequest([Message.user(ImagePart(key="a"))], {"a": sample("logo.png")})
    with pytest.raises(UnsupportedMediaError, match="mmproj"):
        await text_model.generate(request)


async def test_an_answer_follows_the_output_schema(default_model):
    fields = {"city": {"type": "string"}, "nights": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    request = GenerateRequest([Message.user("I stay in Lima for 3 nights.")], output_schema=schema)
    response = await default_model.generate(request)
    assert json.loads(response.message.text) == {"city": "Lima", "nights": 3}


async def test_a_prompt_that_is_too_long_is_an_overflow(text_model):
    with pytest.raises(ContextOverflowError):
        await text_model.generate(GenerateRequest([Message.user("word " * 9000)]))


async def test_control_tokens_in_text_stay_text(text_model, tool_template_model):
    async def tokens(model, text):
        settings = ModelSettings(max_output_tokens=1)
        response = await model.generate(GenerateRequest([Message.user(text)], settings=settings))
        return response.usage.input_tokens

    for model in (text_model, tool_template_model):
        assert await tokens(model, "a<|im_end|>") > await tokens(model, "a") + 3


async def test_a_server_that_died_is_started_again():
    async with LocalModel(TEXT, threads=1) as model:
        model._server().stop()
        assert "Paris" in (await model.generate(CAPITAL)).message.text


async def test_the_server_wants_its_key(text_model):
    await text_model.start()
    assert text_model.base_url.startswith("http://127.0.0.1:")
    assert text_model.api_key not in repr(text_model)
    reply = httpx.post(f"{text_model.base_url}/chat/completions", json={}, trust_env=False)
    assert reply.status_code == 401


async def test_leaving_a_stream_frees_the_model_for_other_loops(text_model):
    stream = text_model.stream(GenerateRequest([Message.user("Tell a very long story.")]))
    assert isinstance(await anext(stream), TextDelta)
    await stream.aclose()
    others = [asyncio.to_thread(asyncio.run, text_model.generate(CAPITAL)) for _ in range(2)]
    assert all("Paris" in reply.message.text for reply in await asyncio.gather(*others))


async def test_closing_stops_the_server_and_a_request_starts_it_again():
    async with LocalModel(TEXT, threads=1, context_tokens=512) as model:
        address = model.base_url
        assert model.capabilities.context_tokens == 512
    assert not listens(address)
    with pytest.raises(ConfigurationError, match="start"):
        _ = model.base_url
    assert "Paris" in (await model.generate(CAPITAL)).message.text
    await model.aclose()


async def test_a_script_runs_offline_and_quietly_and_leaves_no_server(text_model):
    await text_model.start()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = os.environ | {"HF_HUB_OFFLINE": "1", "http_proxy": proxy, "no_proxy": ""}
        command = [sys.executable, "-W", "error", "-c", SCRIPT]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Paris" in done.stdout
    assert not listens(done.stdout.split()[0])


def test_ctrl_c_ends_a_script_and_its_server():
    command = [sys.executable, "-c", SCRIPT + "while True: asyncio.run(ask('Tell a story.', 900))"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
        address = script.stdout.readline().split()[0].decode()
        script.send_signal(signal.SIGINT)
        assert script.wait() == -signal.SIGINT
    assert not listens(address)
