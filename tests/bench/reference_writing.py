"""How long the local model takes to write a reference in a tool call, and how often it is wrong."""

import json
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

import psutil

from multimodal_kit.adapters import LocalModel
from multimodal_kit.events import ResponseEnd
from multimodal_kit.messages import GenerateRequest, Message, ModelSettings, ToolSpec
from tests.bench.reference_tokens import signed_url

SUBJECTS = ["harbour", "garden", "kitten", "bridge", "market", "castle", "forest", "bicycle"]
SUBJECTS += ["desert", "kitchen", "tractor", "violin", "beach", "tower", "rabbit", "lantern"]
TOOLS = ["edit", "tint", "resize", "upscale"]
IMAGE = {"type": "string", "description": "image key"}
CROP = ToolSpec(
    "crop",
    "Crop an image.",
    {"type": "object", "properties": {"image": IMAGE}, "required": ["image"]},
)
INSTRUCTIONS = (
    "Answer each request with a call to the crop tool, as JSON. Copy the reference exactly."
)
GREEDY = ModelSettings(temperature=0, max_output_tokens=600, stop=["}"])
STYLES = ("keys", "URLs", "guided")
OUTCOMES = ("right", "another picture", "no such reference")


@dataclass
class Trial:
    outcome: str
    tokens: int
    reading: float
    """The server's CPU seconds until the first token."""
    writing: float


def pictures(chance, style, count):
    """References by file name. One seed gives the same names in the same order in each style."""
    names = [f"{subject}.jpg" for subject in chance.sample(SUBJECTS, count)]
    first = chance.randint(1, 9)
    keys = [f"user_upload_{first + n:03}" for n in range(count // 2)]
    keys += [f"gen_v{first + n}_{chance.choice(TOOLS)}" for n in range(count - len(keys))]
    urls = [signed_url(chance, chance.randint(300, 500)) for _ in names]
    return dict(zip(names, urls if style == "URLs" else keys, strict=True))


def listing(references):
    """Quotes show where a reference ends. Without them the model runs on past the end of a URL."""
    return "\n".join(json.dumps({"file": name, "image": ref}) for name, ref in references.items())


def example(style):
    """Two calls to imitate, as the model was not trained to make any."""
    shown = dict(
        zip(("map.jpg", "cake.jpg"), pictures(random.Random(0), style, 2).values(), strict=True)
    )
    calls = {name: json.dumps({"tool": "crop", "image": ref}) for name, ref in shown.items()}
    return [
        Message.user(f"{INSTRUCTIONS}\n{listing(shown)}\nCrop cake.jpg"),
        Message.assistant(calls["cake.jpg"]),
        Message.user("Crop map.jpg"),
        Message.assistant(calls["map.jpg"]),
    ]


def request_for(style, references, name):
    if style == "guided":  # the adapter's own way to a call, under a grammar
        labels = [f'[image {key} 1024x768, file "{file}"]' for file, key in references.items()]
        message = Message.user(*labels, f"Crop {name}")
        return GenerateRequest([message], tools=[CROP], settings=ModelSettings(tool_choice="crop"))
    message = Message.user(f"{listing(references)}\nCrop {name}")
    return GenerateRequest([*example(style), message], settings=GREEDY)


def reference_in(message):
    if message.tool_calls:
        return message.tool_calls[0].arguments.get("image")
    found = re.search(r'"image":\s*"([^"]*)"', message.text)
    return found and found[1]


def server_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


async def attempt(model, style, references, name):
    start, first = server_seconds(), None
    async for event in model.stream(request_for(style, references, name)):
        first = first or server_seconds()
        if isinstance(event, ResponseEnd):
            response = event.response
    written = reference_in(response.message)
    wrong = "another picture" if written in references.values() else "no such reference"
    outcome = "right" if written == references[name] else wrong
    trial = Trial(outcome, response.usage.output_tokens, first - start, server_seconds() - first)
    print(f"{style}: {name}, {outcome}, {trial.tokens} tokens: {written}", flush=True)
    return trial


def report(trials):
    print(
        f"\n| reference | {' | '.join(OUTCOMES)} | tokens written | s reading | s writing | s in all |"
    )
    print("|---" * 8 + "|")
    for style, made in trials.items():
        counts = Counter(trial.outcome for trial in made)
        reading, writing = fmean(t.reading for t in made), fmean(t.writing for t in made)
        cells = [*(counts[outcome] for outcome in OUTCOMES), f"{fmean(t.tokens for t in made):.0f}"]
        # A guided call arrives whole, so its time cannot be split.
        cells += ["", ""] if style == "guided" else [f"{reading:.2f}", f"{writing:.2f}"]
        print(f"| {style} | {' | '.join(map(str, cells))} | {reading + writing:.2f} |")


async def main(name, sets, only=None):
    trials = defaultdict(list)
    async with LocalModel(name, threads=1) as model:
        for style in [only] if only else STYLES:
            await model.generate(  # so that the example is in the prompt cache
                request_for(style, pictures(random.Random("warm"), style, 2), "it")
            )
            for number in range(sets):
                references = pictures(random.Random(f"set {number}"), style, 4)
                for wanted in references:
                    trials[style].append(await attempt(model, style, references, wanted))
    report(trials)
