"""A design agent whose Pillow tools pass one upload through crop, recolour and caption, by key.

The user then takes a turn back and tries a branch, and the alias `edited_final` follows each edit.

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


def caption(image: ImageAsset, text: str, height: float = 0.9) -> Media:
    """Write a line across an image, at a height from 0 (the top) to 1."""
    picture = image.to_pil_sync().convert("RGB")
    at = picture.width / 2, picture.height * height
    ImageDraw.Draw(picture).text(at, text, "white", anchor="ms", font_size=picture.width // 14)
    return Media(picture, alias="edited_final")


def scripted():
    return ScriptedModel(
        call("crop", image="user_upload_001", box=[220, 0, 1090, 870]),
        "It is square now: ![](asset:gen_v1_crop)",
        *poster("crimson", "gen_v2_recolor"),
        *poster("teal", "gen_v4_recolor"),
        call("caption", image="edited_final", text="OPEN ALL YEAR", height=0.15),
        "Now with a second line: ![](asset:edited_final)",
    )


def poster(color, tinted):
    yield call("recolor", image="gen_v1_crop", color=color)
    yield call("caption", image=tinted, text="MIRROR LAKE")
    yield "Here is the poster: ![](asset:edited_final)"


async def main(model):
    session = Store().session("poster", user="demo")
    instructions = "You are a designer. Show a result as ![](asset:KEY)."
    async with Agent(model, tools=[crop, recolor, caption], instructions=instructions) as agent:

        async def say(chat, *prompt):
            print(await agent.run(list(prompt), session=chat))
            print(f"  aliases in {chat.id}: {await chat.assets.aliases()}")

        await say(session, "Crop this to a square.", PHOTO)
        await say(session, 'Tint it crimson, and caption it "MIRROR LAKE".')

        # Edit the last message: go back to before it, and say something else.
        asked = [message for message in await session.messages() if message.role == "user"]
        await session.rewind(asked[-1].id)
        await say(session, 'Tint it teal, and caption it "MIRROR LAKE".')

        # Try an idea in a branch. Its edited_final moves, and the first session's stays.
        draft = await session.fork("draft")
        await say(draft, 'Add "OPEN ALL YEAR" to edited_final.')

    for asset in await session.assets.list():
        print(f"{asset.key}: {asset.width}x{asset.height}, from {asset.parents}")
    Path("poster.png").write_bytes(await (await session.assets.get("edited_final")).read())
    history = sum(len(message.model_dump_json()) for message in await session.messages())
    print(f"Wrote poster.png. The whole history is {history:,} bytes.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else scripted()))
