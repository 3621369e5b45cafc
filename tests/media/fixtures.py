"""Files as people have them, made by code. Each function returns the file's bytes or an image."""

import random
from io import BytesIO
from itertools import chain

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

RED, GREEN, BLUE, YELLOW = (220, 30, 30), (30, 180, 30), (30, 30, 220), (230, 220, 30)


def saved(image, format="PNG", **options):
    out = BytesIO()
    if format == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(image).save(out, **options)
    else:
        image.save(out, format, **options)
    return out.getvalue()


def quadrants(size=(120, 80)):
    """Red and green above blue and yellow, which shows any turn or flip."""
    image = Image.new("RGB", (2, 2))
    image.putdata([RED, GREEN, BLUE, YELLOW])
    return image.resize(size, Image.Resampling.NEAREST)


def photo(size=(640, 480), seed=0):
    """Soft shapes with a sensor's grain."""
    chance = random.Random(seed)
    shapes = Image.frombytes("RGB", (12, 9), chance.randbytes(12 * 9 * 3))
    grain = Image.frombytes("RGB", size, chance.randbytes(size[0] * size[1] * 3))
    return Image.blend(shapes.resize(size, Image.Resampling.BICUBIC), grain, 0.06)


def screenshot(size=(800, 600), text="Line {} of the report: all is well"):
    image = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(18)
    for number, top in enumerate(range(10, size[1] - 20, 30), 1):
        draw.text((20, top), text.format(number), "black", font)
    return image


def phone_photo(image, orientation=6, format="JPEG"):
    """A file that shows as `image`, but is stored turned and says where it was taken."""
    turn = Image.Transpose
    undo = [None, turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM]
    undo += [turn.TRANSPOSE, turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "SecretCam"
    exif[0x8825] = {1: "N", 2: (48.0, 51.0, 30.0)}
    stored = image.transpose(undo[orientation - 1]) if orientation > 1 else image
    return saved(stored, format, exif=exif.tobytes())


def animation(colours=(RED, GREEN, BLUE), format="GIF", milliseconds=500):
    first, *rest = (Image.new("RGB", (64, 48), colour) for colour in colours)
    return saved(first, format, save_all=True, append_images=rest, duration=milliseconds)


def svg(body, attributes='viewBox="0 0 200 100"'):
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return f"<svg {namespaces} {attributes}>{body}</svg>".encode()


def tone(seconds, rate=16_000, quiet=()):
    """Mono PCM of a 440 Hz tone, silent during each (from, to) of `quiet`."""
    times = np.arange(int(seconds * rate)) / rate
    samples = 12_000 * np.sin(2 * np.pi * 440 * times)
    for start, end in quiet:
        samples[int(start * rate) : int(end * rate)] = 0
    return samples.astype("<i2").tobytes()


def recording(
    format, *, audio=None, video=None, pcm=b"", pictures=(), fps=5, rotation=0, out=None, **options
):
    """A file with these codecs. `pictures` are the frames, and `options` go to the container."""
    file = out or BytesIO()
    with av.open(file, "w", format, options=options) as container:
        container.metadata["location"] = "+48.8583+002.2945/"
        frames = iter(pictures)
        first = next(frames, None)
        if video:
            eye = container.add_stream(video, rate=fps, options={"preset": "ultrafast", "g": "25"})
            eye.codec_context.width, eye.codec_context.height = first.size
            eye.set_display_rotation(rotation)
            eye.codec_context.thread_count = 1  # libvpx's threads crawl on a busy machine
        if audio:
            ear = container.add_stream(audio, rate=16_000, layout="mono")
            for start in range(0, len(pcm), 32_000):
                samples = np.frombuffer(pcm[start : start + 32_000], "<i2")[None]
                frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
                frame.sample_rate, frame.pts = 16_000, start // 2
                container.mux(ear.encode(frame))
            container.mux(ear.encode(None))
        if video:
            for picture in chain([first], frames):
                container.mux(eye.encode(av.VideoFrame.from_image(picture)))
            container.mux(eye.encode(None))
    return None if out else file.getvalue()


def slides(texts, each, size=(320, 180)):
    """Frames that show each text for `each` frames."""
    for text in texts:
        image = Image.new("RGB", size, "white")
        ImageDraw.Draw(image).text((20, 60), text, "black", font_size=28)
        yield from [image] * each


def pdf(pages, password=None, size=A4):
    """Each page is text, or an image that fills it, as a scan does."""
    out = BytesIO()
    canvas = Canvas(out, size, encrypt=password)
    for page in pages:
        if isinstance(page, str):
            lines = canvas.beginText(50, 780)
            lines.textLines(page)
            canvas.drawText(lines)
        else:
            canvas.drawImage(ImageReader(page), 0, 0, *size)
        canvas.showPage()
    canvas.save()
    return out.getvalue()


def office(document):
    out = BytesIO()
    document.save(out)
    return out.getvalue()
