"""The default model, through an Agent and the command."""

import subprocess
import sys

import pytest
from PIL import Image
from pydantic import BaseModel

from multimodal_kit import Agent, ImageAsset, Media
from tests.local.models import MEDIA

pytestmark = pytest.mark.model


def test_a_second_process_carries_on_about_the_receipt(tmp_path):
    def chat(*arguments):
        command = [sys.executable, "-c", "from multimodal_kit.cli import main; main()", "chat"]
        command += ["--store", tmp_path, "--session", "shopping", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "36.72" in chat("-a", MEDIA / "receipt.jpg", "What is the total?")
    assert "8.45" in chat("How much was the olive oil?")


async def test_a_receipt_becomes_typed_output(default_model):
    class Receipt(BaseModel):
        shop: str
        total: float

    agent = Agent(default_model, output_type=Receipt)
    receipt = (await agent.run("Read the receipt.", MEDIA / "receipt.jpg")).output
    assert (receipt.shop.title(), receipt.total) == ("Fernhill Grocery", 36.72)


async def test_a_tool_gets_the_upload_by_its_key(default_model):
    async def recolor(image: ImageAsset, color: str) -> Media:
        """Tint an image."""
        picture = (await image.to_pil()).convert("RGB")
        return Media(Image.blend(picture, Image.new("RGB", picture.size, color), 0.6))

    reply = await Agent(default_model, tools=[recolor]).run("Make it blue", MEDIA / "logo.png")
    [made] = reply.assets
    assert made.parents == ("user_upload_001",)
    red, _, blue = (await made.to_pil()).getpixel((256, 80))[:3]
    assert blue > red
    assert reply.finish_reason == "stop"
