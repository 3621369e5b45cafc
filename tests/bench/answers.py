"""Do the savings cost answers? Usage: python -m tests.bench.answers [--model NAME] [ROW ...]

The real local model answers the same questions in each set-up. Uploads and edits between the
questions are scripted, so that every set-up has the same pictures behind it.
"""

import argparse
import asyncio
from collections import Counter
from dataclasses import replace

from multimodal_kit import Agent, ContextPolicy, ImageAsset, Media, ModelSettings, Store
from multimodal_kit.adapters import LocalModel
from multimodal_kit.agent import BeforeModel
from multimodal_kit.events import ResponseEnd
from multimodal_kit.messages import Attachment, GenerateResponse, Message
from multimodal_kit.testing import call
from tests.bench.answer_cases import KINDS, Edit, Question, Upload, conversations

ROWS = ("originals", "defaults", "no-ocr", "window", "no-recall")
SHORT = ModelSettings(max_output_tokens=40)


class CuedModel(LocalModel):
    """The local model, except that it first says whatever is in `cues`."""

    def __init__(self, name):
        super().__init__(name, threads=1)
        self.cues, self._own_ocr = [], self.ocr

    def use_ocr(self, wanted):
        self.ocr = self._own_ocr if wanted else None

    async def stream(self, request):
        if self.cues:
            yield ResponseEnd(GenerateResponse(Message.assistant(self.cues.pop(0)), model=self.id))
        else:
            async for event in super().stream(request):
                yield event


async def attach_originals(event):
    """Send the whole history with every original, in place of the prepared request."""
    if isinstance(event, BeforeModel):
        session = event.run.session
        messages = await session.messages()
        assets = await session.assets.find(part.key for m in messages for part in m.media)
        media = {key: Attachment(await a.read(), a.mime_type) for key, a in assets.items()}
        event.request = replace(event.request, messages=messages, media=media)


def options(row, model):
    if row == "originals":
        return {"hooks": [attach_originals]}
    if row in (
        "window",
        "no-recall",
    ):  # six pictures, as for a hosted model, at this model's price for one
        six = 6 * model.capabilities.image_tokens.count((1568, 1176))
        policy = ContextPolicy(max_media_tokens=six, recall=row == "window")
        return {"context_policy": policy, "builtin_tools": ["view_asset"]}
    return {}


async def converse(model, row, steps, session):
    """Yield each question with its reply."""
    model.use_ocr(row == "defaults")
    agent = Agent(model, settings=SHORT, **options(row, model))

    def edit(image: ImageAsset) -> Media:
        """Change a picture."""
        return Media(step.picture)

    editor = Agent(model, tools=[edit], **options(row, model))
    for step in steps:
        match step:
            case Upload():
                model.cues += ["Got it."]
                await agent.run("Here is a picture.", step.picture, session=session)
            case Edit():
                latest = [part for m in await session.messages() for part in m.media][-1]
                model.cues += [call("edit", image=latest.key), "Done."]
                await editor.run(step.words, session=session)
            case Question():
                yield step, await agent.run(step.words, *step.pictures, session=session)


def report(rows, marks, tokens):
    print(f"\n| set-up | {' | '.join(KINDS)} | all | won, lost | input tokens |")
    print("|---" * (len(KINDS) + 4) + "|")
    for row in rows:
        groups = [[right for q, right in marks[row] if q.kind == kind] for kind in KINDS]
        groups.append([right for _, right in marks[row]])
        scores = " | ".join(f"{sum(group)} of {len(group)}" for group in groups)
        gaps = Counter(a - b for (_, a), (_, b) in zip(marks[row], marks[rows[0]], strict=True))
        print(f"| {row} | {scores} | {gaps[1]}, {gaps[-1]} | {tokens[row]:,} |")
    print(f"\nQuestions won and lost are against {rows[0]}.")


async def main(name, rows):
    marks, tokens = {row: [] for row in rows}, Counter()
    async with CuedModel(name) as model, Store() as store:
        for number, steps in enumerate(conversations()):
            for row in rows:
                session = store.session(f"{row}-{number}", user="bench")
                async for question, reply in converse(model, row, steps, session):
                    right = question.is_right(reply.text)
                    marks[row].append((question, right))
                    tokens[row] += reply.usage.input_tokens
                    mark = "right" if right else "WRONG"
                    print(f"{row:9} {mark} {question.words} {reply.text!r}", flush=True)
    report(rows, marks, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(ROWS)}")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"the rows are {', '.join(ROWS)}, not {', '.join(unknown)}")
    asyncio.run(main(given.model, given.rows or ROWS))
