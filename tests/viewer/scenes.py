"""Sessions worth looking at, made by real turns of scripted models."""

import asyncio
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from PIL import Image, ImageOps
from pydantic import BaseModel

from multimodal_kit import (
    Agent,
    BestOf,
    Capabilities,
    ContextPolicy,
    GenerateResponse,
    ImageAsset,
    Media,
    MediaError,
    Message,
    OutputError,
    RateLimitError,
    ToolError,
    Usage,
    tool,
)
from multimodal_kit.testing import ScriptedModel, call
from tests.context.engines import Ears, Ocr
from tests.media.fixtures import pdf, quadrants, saved
from tests.pictures import picture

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


# One store with something of everything that an operator has to find or understand.

INSTRUCTIONS = "You are the studio's assistant. Answer in a sentence."
LONG_TURNS = 170


class Total(BaseModel):
    dollars: float


async def lookup(city: str) -> str:
    """Look up the weather."""
    if city == "Atlantis":
        raise ToolError("There is no such city.")
    return "Sunny."


@tool(needs_approval=True)
async def pay(dollars: int) -> str:
    """Pay a bill."""
    return f"Paid {dollars}."


def saying(*script, **options):
    return Agent(ScriptedModel(*script, repeat=len(script) == 1), **options)


async def troubles(store, ids):
    session = store.session("damaged", user="bob")
    await saying("Hello.").run("Good morning", session=session)
    with suppress(MediaError):
        broken = Media(picture("red", (400, 300))[:120], filename="holiday.png")
        await saying("Seen.").run("What is this?", broken, session=session)
    await saying("Fine.").run("Never mind the Zeppelin", session=session)

    session = store.session("weather", user="Carol")
    calls = [call("lookup", city=city) for city in ["Atlantis", *["Oslo"] * 24]]
    agent = saying(*calls, "Sunny in Oslo.", tools=[lookup], max_rounds=30)
    ids["tree"] = (await agent.run("How is the weather?", session=session)).trace_id
    ids["asked"] = (
        await saying("Bye.").run("Thanks", session=session, request_id="req-7")
    ).trace_id

    try:
        agent = saying("About forty.", output_type=Total)
        await agent.run("What is the total?", session=store.session("typed", user="bob"))
    except OutputError as error:
        ids["typed"] = error.trace_id


async def files(store, ids):
    clear = Image.new("RGBA", (1500, 300))
    clear.paste("crimson", (500, 50, 1000, 250))
    wide = quadrants().resize((5712, 240))
    given = {"heic": saved(wide, "HEIF"), "tiff": saved(wide, "TIFF"), "clear": saved(clear)}
    given["report"] = pdf([f"Chapter {n}" for n in range(1, 13)])
    attached = [Media(data, key=key, label_only=True) for key, data in given.items()]
    await saying("Filed.").run("File these", *attached, session=store.session("files", user="bob"))

    agent = saying("Noted.", transcriber=Ears("The meeting has moved to Thursday."))
    session = store.session("voice", user="bob")
    ids["voice"] = (await agent.run(MEDIA / "voice_note.ogg", session=session)).trace_id

    look = call("view_asset", key=UPLOAD, region=[0, 0, 60, 40])
    agent = saying(look, "Red.", instructions=INSTRUCTIONS, builtin_tools=["view_asset"])
    session = store.session("region", user="bob")
    reply = await agent.run("What is at the top left?", saved(quadrants()), session=session)
    ids["region"] = reply.trace_id


async def long_sessions(store, ids):
    session = store.session("album", user="alice")
    policy = ContextPolicy(
        max_input_tokens=6000, summarizer=ScriptedModel("Ninety snaps.", repeat=True)
    )
    agent = saying("Seen.", instructions=INSTRUCTIONS, context_policy=policy)
    await agent.run("The locker code is 4417, under the walrus statue.", session=session)
    for batch in range(9):
        snaps = [picture((batch * 25, n * 25, 90), (320, 240)) for n in range(10)]
        await agent.run(f"Roll {batch}. " + "Such a fine day. " * 200, *snaps, session=session)
    question = f"What was the locker code by the walrus? And show {UPLOAD}."
    ids["album"] = (await agent.run(question, session=session)).trace_id

    session = store.session("long", user="alice")
    pairs = (
        (Message.user(f"Question {n}"), Message.assistant("Yes.")) for n in range(1, LONG_TURNS + 1)
    )
    await session.append(*(message for pair in pairs for message in pair))


async def branches(store, ids):
    session = store.session("poster", user="alice")
    ids["poster"] = (await poster(session, seconds=0.05))[0].trace_id
    await saying("You are welcome.").run("Thank you", session=session)
    await session.update(title="Spring poster")
    await session.assets.delete("gen_v1_crop")

    session = store.session("drafts", user="alice")
    await saying("Blue.").run("Name a colour", session=session)
    await saying("A square.").run("Name a shape", picture("green"), session=session)
    second = (await session.messages())[2].id
    fork = await session.fork("drafts-2", before=second)
    await saying("Seven.").run("Name a number", session=fork)
    await session.rewind(second)
    await saying("A cat.").run("Name an animal", session=session)


async def everything(store):
    """Fill a store. Gives the ids of the traces that are worth opening."""
    ids = {}
    for scene in troubles, files, long_sessions, branches:
        await scene(store, ids)
    return ids
