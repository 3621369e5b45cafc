"""An Agent is asked about pictures. Usage: python -m tests.bench.local_pictures [MODEL]

Each picture gets one conversation, so all but its first question are follow-ups. The questions
and answers are model-labelled.
"""

import asyncio
import sys
import time
from collections import Counter

from PIL import Image, ImageDraw, ImageFont

from multimodal_kit import Agent, ModelSettings, Store
from multimodal_kit.adapters import LocalModel


def page(size, points, text, paper="white", ink="black", tilt=0):
    """Lines of text; what follows a bar is set against the right margin."""
    image = Image.new("RGB", size, paper)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(points)
    for index, line in enumerate(text.split("\n")):
        left, _, right = line.partition("|")
        draw.text((70, 70 + index * points * 1.7), left, ink, font)
        draw.text((size[0] - 70, 70 + index * points * 1.7), right, ink, font, "ra")
    return image.rotate(tilt, Image.BICUBIC, fillcolor="gray")


def chart():
    image = page((900, 600), 30, "Rainfall by month")
    draw = ImageDraw.Draw(image)
    for index, (month, height) in enumerate({"April": 150, "May": 340, "June": 90}.items()):
        draw.rectangle((150 + 220 * index, 500 - height, 290 + 220 * index, 500), "green")
        draw.text((180 + 220 * index, 515), month, "black", ImageFont.load_default(28))
    return image


def shapes():
    image = Image.new("RGB", (800, 500), "white")
    ImageDraw.Draw(image).ellipse((80, 130, 320, 370), "blue")
    ImageDraw.Draw(image).polygon([(460, 370), (590, 130), (720, 370)], "yellow")
    return image


CAFE = "Blue Heron Cafe\nTable 9\n2 Soup|13.00\n1 Risotto|16.50\n3 Lemonade|10.50\nSubtotal|40.00"
CAFE += "\nService|5.00\nTotal|45.00\nCash|50.00\nChange|5.00"
TICKET = "BOARDING PASS\nFlight KX 482\nFrom Lisbon|To Vienna\nGate B17|Seat 23A\nBoarding 08:35"
LABEL = "Nutrition per 100 g\nEnergy|412 kcal\nFat|14 g\nSugars|21 g\nProtein|7.5 g\nSalt|0.9 g"
PHONE = "Settings\nNetwork|Attic-5G\nBattery|64%\nStorage|81 GB free\nVersion|14.2.1"
NOTICE = "POOL CLOSED\nfor repairs\nuntil 9 August"
PICTURES = [
    (
        page((1500, 2600), 64, CAFE, "ivory", tilt=-3),
        {"What is the total?": "45", "And the risotto?": "16.5", "Which table?": "9"},
    ),
    (
        page((1100, 500), 36, TICKET, "lightyellow"),
        {"Which gate?": "b17", "Where am I flying to?": "vienna", "What is my seat?": "23a"},
    ),
    (
        page((3000, 2000), 40, LABEL),
        {"How much protein is there?": "7.5", "How many calories?": "412"},
    ),
    (
        page((1080, 2340), 38, PHONE, "black", "white"),
        {"How full is the battery?": "64", "What version is it running?": "14.2.1"},
    ),
    (
        page((900, 600), 90, NOTICE, "darkred", "white", 5),
        {"Why is it closed?": "repair", "When does it reopen?": "august"},
    ),
    (chart(), {"Which month had the most rain?": "may", "What colour are the bars?": "green"}),
    (shapes(), {"What colour is the circle?": "blue", "What is the other shape?": "triangle"}),
]


async def main(name):
    right, asked, seconds = Counter(), Counter(), Counter()
    async with LocalModel(name) as model, Store() as store:
        agent = Agent(model, settings=ModelSettings(max_output_tokens=50))
        for number, (picture, questions) in enumerate(PICTURES):
            session, media = store.session(str(number), user="bench"), [picture]
            for question, wanted in questions.items():
                kind, start = "first question" if media else "follow-up", time.perf_counter()
                reply = await agent.run(question, *media, session=session)
                seconds[kind] += time.perf_counter() - start
                asked[kind] += 1
                right[kind] += wanted in reply.text.lower()
                print(f"{question} ({wanted}) {reply.text!r}")
                media = []
    for kind, count in asked.items():
        print(f"{kind}: {right[kind]} of {count}, {seconds[kind] / count:.1f} s each")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else None))
