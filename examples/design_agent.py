"""A design agent whose Pillow tools pass one upload through crop, recolour and caption, by key.

uv run python examples/design_agent.py                  # a scripted model, with no key
uv run python examples/design_agent.py openai:gpt-6-sol     # any real one
"""

import asyncio
import sys
from pathlib import Path

from PIL import ImageDraw, ImageOps

from multimodal_kit import Agent, Box, ImageAsset, Media, Store
from multimodal_kit.testing import ScriptedModel, call

PHOTO = Path(__file__).parent / "media" / "landscape.jpg"


def crop(image: ImageAsset, box: Box) -> Media:
    """Cut out a part of an image."""
    return Media(image.to_pil_sync().crop(box.bounds))


def recolor(image: ImageAsset, color: str) -> Media:
    """Tint an image.

    Args:
        color: A CSS colour, such as "navy".
    """
    grey = ImageOps.grayscale(image.to_pil_sync())
    return Media(ImageOps.colorize(grey, black="black", mid=color, white="white"))


def caption(image: ImageAsset, text: str) -> Media:
    """Write a line across the foot of an image."""
    picture = image.to_pil_sync().convert("RGB")
    foot = picture.width / 2, picture.height * 0.9
    ImageDraw.Draw(picture).text(foot, text, "white", anchor="ms", font_size=picture.width // 14)
    return Media(picture, key="poster")


def scripted():
    return ScriptedModel(
        call("crop", image="user_upload_001", box=[220, 0, 1090, 870]),
        "It is square now: ![](asset:gen_v1_crop)",
        call("recolor", image="gen_v1_crop", color="teal"),
        call("caption", image="gen_v2_recolor", text="MIRROR LAKE"),
        "Here is the poster: ![](asset:poster)",
    )


async def main(model):
    session = Store().session("poster", user="demo")
    instructions = "You are a designer. Show a result as ![](asset:KEY)."
    async with Agent(model, tools=[crop, recolor, caption], instructions=instructions) as agent:
        print(await agent.run("Crop this to a square.", PHOTO, session=session))
        print(await agent.run('Tint it teal, and caption it "MIRROR LAKE".', session=session))

    for asset in await session.assets.list():
        print(f"{asset.key}: {asset.width}x{asset.height}, from {asset.parents}")
    Path("poster.png").write_bytes(await asset.read())
    history = sum(len(message.model_dump_json()) for message in await session.messages())
    print(f"Wrote poster.png. The whole history is {history:,} bytes.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else scripted()))
