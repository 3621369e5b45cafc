"""The tokens of a ten-turn image task, with keys, with signed URLs and with base64 in the text."""

import base64
import io
import json
import random
import re
import string
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image, ImageEnhance
from tokenizers import Tokenizer

from multimodal_kit import Agent, ImageAsset, Media, Store
from multimodal_kit.testing import ScriptedModel, call

PHOTO = Path(__file__).parents[2] / "examples/media/landscape.jpg"
TOKENIZERS = ("openai-community/gpt2", "HuggingFaceTB/SmolVLM-500M-Instruct")
WISHES = (
    "Please make a poster of this photo.",
    "Make the light warmer.",
    "Put the title at the top, in white.",
    "The sky is too pale. Deepen it.",
    "Try a heavier typeface.",
    "Add a thin border.",
    "Move the title down a little.",
    "Give it more contrast.",
    "Add the date in the bottom corner.",
    "Sharpen it for print.",
)
DONE = "Here is the new version. Tell me what you would like to change next."
LABEL = re.compile(r"\[image (\w+) .*\]")
KEY = re.compile(r"user_upload_\d+|gen_v\d+_edit")


def signed_url(chance, length):
    """A made-up link in the shape of S3's. A session token brings it up to `length`."""
    account = "".join(chance.choices(string.ascii_uppercase + "234567", k=20))
    url = (
        f"https://example.com/{chance.randbytes(4).hex()}.jpeg?X-Amz-Algorithm=AWS4-HMAC-SHA256"
        f"&X-Amz-Credential={account}%2F20260314%2Fus-east-1%2Fs3%2Faws4_request"
        f"&X-Amz-Date=20260314T10{chance.randrange(60):02}00Z&X-Amz-Expires=3600"
        f"&X-Amz-SignedHeaders=host&X-Amz-Signature={chance.randbytes(32).hex()}"
    )
    token = "&X-Amz-Security-Token=" + base64.urlsafe_b64encode(chance.randbytes(length)).decode()
    return url + token[: length - len(url)] if length - len(url) > 30 else url


def jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


async def edit(image: ImageAsset, instruction: str) -> Media:
    """Change an image as the instruction says."""
    picture = (await image.to_pil()).resize((1024, 768))
    return Media(jpeg(ImageEnhance.Color(picture).enhance(1.05)))


async def converse():
    """The scripted model after a 12-megapixel photo and ten edits, and all that it wrote."""
    keys = ["user_upload_001", *(f"gen_v{n}_edit" for n in range(1, len(WISHES)))]
    calls = [call("edit", image=k, instruction=wish) for k, wish in zip(keys, WISHES, strict=True)]
    model = ScriptedModel(*(step for made in calls for step in (made, DONE)))
    agent, media = Agent(model, tools=[edit]), [jpeg(Image.open(PHOTO).resize((4032, 3024)))]
    async with Store() as store:
        session = store.session("poster", user="bench")
        for wish in WISHES:
            await agent.run(wish, *media, session=session)
            media = []
        return model, [
            message for message in await session.messages() if message.role == "assistant"
        ]


def texts(parts):
    for part in parts:
        if part.type == "text":
            yield part.text
        elif part.type == "tool_call":
            yield json.dumps({"name": part.name, "arguments": part.arguments})
        elif part.type == "tool_result":
            yield from texts(part.content)


@dataclass
class Style:
    """One way to send the conversation. With no `references` it is sent as it was prepared."""

    name: str
    attached: str
    """Which pictures go as images: "window", "all" or "none"."""
    references: dict | None = None
    in_calls: bool = True
    """Whether the model writes the reference in its calls, or still a short name."""

    def rewrite(self, text):
        if self.references is None:
            return text
        if label := LABEL.fullmatch(text):  # the reference alone, without the label's other facts
            return self.references[label[1]]
        return KEY.sub(lambda key: self.references[key[0]], text) if self.in_calls else text

    def input_texts(self, request):
        for tool in request.tools:
            if self.references is None or tool.name == "edit":  # only keys pay for built-in tools
                yield json.dumps(vars(tool))
        for message in request.messages:
            yield from map(self.rewrite, texts(message.parts))

    def image_keys(self, request):
        every = [sighting.key for sighting in request.sightings]
        return {"window": list(request.media), "all": every, "none": []}[self.attached]


def styles(pictures):
    chance = random.Random(1)
    yield Style("keys", "window")
    yield Style("keys", "all")
    for length in (300, 500):
        urls = {key: signed_url(chance, length) for key in pictures}
        name = f"URLs of {len(urls['user_upload_001'])} characters"
        yield Style(name, "window", urls)
        yield Style(name, "all", urls)
    inline = {key: base64.b64encode(picture.data).decode() for key, picture in pictures.items()}
    yield Style("base64", "none", inline, in_calls=False)


def counter(name):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    return cache(lambda text: len(tokenizer.encode(text, add_special_tokens=False)))


async def main():
    model, written = await converse()
    requests, formula = model.requests, model.capabilities.image_tokens
    pictures = {key: picture for request in requests for key, picture in request.media.items()}
    price = {key: formula.count((p.width, p.height)) for key, p in pictures.items()}
    mean_size = sum(len(picture.data) for picture in pictures.values()) // len(pictures)
    print(f"{len(requests)} requests; {len(pictures)} pictures of {mean_size:,} bytes on average")
    for name in TOKENIZERS:
        count, ours = counter(name), None
        print(f"\n{name}\n\n| reference | attached | text in | text out | image | total ", end="")
        print("| keys save, text | keys save, total |\n" + "|---" * 8 + "|")
        for style in styles(pictures):
            read = sum(count(text) for request in requests for text in style.input_texts(request))
            wrote = sum(count(style.rewrite(text)) for m in written for text in texts(m.parts))
            images = sum(price[key] for request in requests for key in style.image_keys(request))
            sums = read + wrote, read + wrote + images
            ours = ours or sums
            cells = [f"{number:,}" for number in (read, wrote, images, sums[1])]
            cells += [f"{1 - mine / theirs:.1%}" for mine, theirs in zip(ours, sums, strict=True)]
            print(f"| {style.name} | {style.attached} | {' | '.join(cells)} |")
