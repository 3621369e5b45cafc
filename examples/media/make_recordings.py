"""Makes the voice note, the scanned letter and the video. Needs the `local` extra."""

import asyncio
import io

import av
import numpy as np
from make_pictures import HERE, font, landscape, photographed
from PIL import Image, ImageDraw

from multimodal_kit.adapters import LocalSpeaker

LETTER = """12 February 2026

Dear tenant,

Your lease for Flat 4, 19 Mill Street, ends on 31 May 2026.
We are pleased to offer you another twelve months.

The new rent will be $1,240 a month.
The deposit that we hold stays the same.

To accept, please sign this letter and return it by 15 April.

Yours faithfully,
Alder Court Lettings"""


def add_speech(container, stream, text):
    wav = asyncio.run(LocalSpeaker().synthesize(text)).media[0].data
    with av.open(io.BytesIO(wav)) as source:
        for frame in [*source.decode(audio=0), None]:
            container.mux(stream.encode(frame))


def voice_note():
    with av.open(HERE / "voice_note.ogg", "w") as container:
        stream = container.add_stream("libopus", 24_000, layout="mono", bit_rate=24_000)
        words = "Hello. The team meeting has moved to Thursday. Please bring the budget report."
        add_speech(container, stream, words)


def scan():
    page = Image.new("RGB", (1240, 1754), "#fbfbfb")
    draw = ImageDraw.Draw(page)
    draw.text((140, 150), "Alder Court Lettings", "#222", font("Serif-Bold", 48))
    draw.line((140, 230, 1100, 230), "#222", 3)
    draw.text((140, 300), LETTER, "#222", font("Serif", 28), spacing=22)
    page = photographed(page.rotate(-0.7, Image.BICUBIC, fillcolor="#eee"))
    page.convert("L").save(HERE / "scan.pdf", resolution=150, quality=45)


def video():
    view = landscape()
    with av.open(HERE / "video.mp4", "w") as container:
        frames = container.add_stream("libx264", 12, {"crf": "28"}, width=640, height=360)
        sound = container.add_stream("aac", 22_050, layout="mono", bit_rate=32_000)
        add_speech(container, sound, "Welcome to Mirror Lake. You can rent a canoe at the pier.")
        for index in range(48):  # a pan across the lake, then a notice
            frame = view.crop((index * 6, 200, 1280 + index * 6, 920)).resize((640, 360))
            container.mux(frames.encode(av.VideoFrame.from_ndarray(np.asarray(frame))))
        notice = Image.new("RGB", (640, 360), "#14452f")
        words = "The last ferry\nleaves at 6:45 pm"
        ImageDraw.Draw(notice).text(
            (320, 180), words, "white", font("Sans-Bold", 50), "mm", 16, "center"
        )
        for _ in range(36):
            container.mux(frames.encode(av.VideoFrame.from_ndarray(np.asarray(notice))))
        container.mux(frames.encode(None))


if __name__ == "__main__":
    voice_note()
    scan()
    video()
