"""Sessions worth looking at, made by real turns of scripted models."""

import asyncio
from decimal import Decimal
from pathlib import Path

from PIL import ImageOps

from multimodal_kit import (
    Agent,
    BestOf,
    Capabilities,
    GenerateResponse,
    ImageAsset,
    Media,
    Message,
    RateLimitError,
    Usage,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.context.engines import Ears, Ocr

MEDIA = Path(__file__).parents[2] / "examples" / "media"
UPLOAD = "user_upload_001"
BLIND = Capabilities(input_types=frozenset())


async def crop(image: ImageAsset, width: int, height: int) -> Media:
    """Cut out the middle of a picture."""
    return Media(ImageOps.fit(await image.to_pil(), (width, height)))


async def duotone(image: ImageAsset, dark: str, light: str) -> Media:
    """Redraw a picture in two colours."""
    return Media(ImageOps.colorize((await image.to_pil()).convert("L"), dark, light))


def priced(answer, seconds=0):
    """A step that takes time and costs money."""

    async def step(request):
        await asyncio.sleep(seconds)
        usage = Usage(
            input_tokens=request.estimated_tokens, output_tokens=40, cost=Decimal("0.0042")
        )
        return GenerateResponse(Message.assistant(answer), usage=usage)

    return step


async def poster(session, seconds=0):
    """A rate limit, a fallback and two edits of one upload. Gives the reply and the model."""
    limited = ScriptedModel(RateLimitError("Too many requests", status=429), id="scripted:first")
    script = (
        call("crop", image=UPLOAD, width=900, height=600),
        call("duotone", image="gen_v1_crop", dark="#10204a", light="#b8ffe6"),
        "Here it is, cropped and in two cool tones.",
    )
    model = ScriptedModel(*(priced(step, seconds) for step in script), id="scripted:backup")
    agent = Agent([limited, model], tools=[crop, duotone])
    prompt = "Make a cool-toned poster of this."
    return await agent.run(prompt, MEDIA / "landscape.jpg", session=session), model


async def recordings(session):
    model = ScriptedModel("The meeting is on Thursday, the ferry at 6:45, and the rent is $1,240.")
    files = [MEDIA / name for name in ("voice_note.ogg", "video.mp4", "scan.pdf")]
    agent = Agent(model, transcriber=Ears("The meeting has moved to Thursday."))
    return await agent.run("Sum these up.", *files, session=session), model


async def receipt(session):
    """A model with no vision, which gets the better of two engines' text."""
    ocr = BestOf(Ocr(lambda image: "FERNHILL GROCERY\nTOTAL $36.72"), Ocr())
    agent = Agent(ScriptedModel("$36.72.", capabilities=BLIND, id="scripted:blind"), ocr=ocr)
    return await agent.run("What is the total?", MEDIA / "receipt.jpg", session=session)
