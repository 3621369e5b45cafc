import asyncio
import json
import os
import subprocess
import sys

import pytest
from aiohttp import web

from tests.local.models import MEDIA

COMMAND = [sys.executable, "-m", "multimodal_kit", "chat"]


@pytest.fixture
async def chat():
    """Runs the command against a server that says how many images and messages it was sent."""

    async def complete(request):
        text = await request.text()
        counts = f"{text.count('data:image/')} images, {len((await request.json())['messages'])} messages"
        tick = "✓" * ("Tick" in text)
        reason = "eos_of_a_new_kind" if "Trail off" in text else "stop"
        event = json.dumps(
            {"choices": [{"delta": {"content": f"\x1b{counts}{tick}"}, "finish_reason": reason}]}
        )
        return web.Response(
            text=f"data: {event}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    env = {**os.environ, "VLLM_BASE_URL": f"http://127.0.0.1:{runner.addresses[0][1]}/v1"}

    def run(*arguments, typed="", **variables):
        command = [*COMMAND, "--model", "vllm:any", *arguments]
        return asyncio.to_thread(
            subprocess.run,
            command,
            input=typed,
            env=env | variables,
            capture_output=True,
            encoding="latin-1",
            timeout=60,
        )

    yield run
    await runner.cleanup()


async def test_a_second_process_carries_on_and_still_sees_the_picture(chat, tmp_path):
    kept = "--store", tmp_path, "--session", "one"
    first = await chat(*kept, "-a", MEDIA / "receipt.jpg", "Total?")
    assert (first.stdout, first.stderr) == (
        "1 images, 1 messages\n",
        "[user_upload_001] receipt.jpg\n",
    )
    assert (await chat(*kept, "Tax?")).stdout == "1 images, 3 messages\n"


async def test_with_no_prompt_it_reads_a_conversation(chat):
    done = await chat(typed=f"Hello\n/attach {MEDIA / 'logo.png'}\nAnd this?\n/quit\nUnread\n")
    assert done.stdout == "0 images, 1 messages\n1 images, 3 messages\n"


async def test_a_mistake_is_one_line_that_names_the_cause(chat):
    for arguments, cause in (
        (["-a", "missing.jpg"], "No such file"),
        (["--session", "x"], "--store"),
    ):
        done = await chat(*arguments, "Hi")
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert cause in done.stderr


async def test_the_key_in_the_environment_encrypts_the_store(chat, tmp_path):
    key = {"MULTIMODAL_KIT_KEY": "ab" * 32}
    await chat("--store", tmp_path, "A private question", **key)
    assert (await chat("--store", tmp_path, "More", **key)).stdout == "0 images, 3 messages\n"
    assert b"private question" not in b"".join(f.read_bytes() for f in tmp_path.glob("store.db*"))


async def test_input_in_another_encoding_is_an_error(chat):
    done = await chat(typed="Café\n", PYTHONIOENCODING="utf-8")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "utf-8" in done.stderr


async def test_an_answer_survives_a_terminal_that_lacks_its_letters(chat):
    done = await chat("Tick", PYTHONIOENCODING="cp1252")
    assert done.stdout == "0 images, 1 messages\\u2713\n"


async def test_an_answer_that_ends_for_an_unknown_reason_is_shown_and_is_an_error(chat):
    done = await chat("Trail off")
    assert (done.returncode, done.stdout) == (1, "0 images, 1 messages\n")
    assert "unknown reason" in done.stderr
