"""Draws the sample pictures. Needs numpy and the DejaVu fonts."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

HERE = Path(__file__).parent
random = np.random.default_rng(7)

ITEMS = [
    ("Sourdough loaf", 5.50),
    ("Whole milk 1L", 2.19),
    ("Eggs, dozen", 4.79),
    ("Tomatoes 0.8kg", 3.12),
    ("Ground coffee", 9.95),
    ("Olive oil 500ml", 8.45),
]


def font(name, size):
    return ImageFont.truetype(f"DejaVu{name}.ttf", size)


def noise(size, cells, octaves=5):
    """Cloud-like values around zero, with `cells` bumps across and down."""
    total = np.zeros(size[::-1])
    for octave in range(octaves):
        grid = random.normal(size=(cells[1] << octave, cells[0] << octave)).astype("f")
        total += np.asarray(Image.fromarray(grid).resize(size, Image.BICUBIC)) / 1.9**octave
    return total


def picture(pixels):
    return Image.fromarray(np.clip(pixels, 0, 255).astype("uint8"))


def photographed(image):
    """Add a lens's softness and dark corners, and a sensor's grain."""
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)), float)
    y, x = np.ogrid[-1 : 1 : image.height * 1j, -1 : 1 : image.width * 1j]
    light = 1 - 0.11 * ((x + 0.2) ** 2 + (y + 0.2) ** 2)
    return picture(pixels * light[..., None] + random.normal(0, 1.6, pixels.shape))


def receipt():
    subtotal = sum(price for _, price in ITEMS)
    tax = subtotal * 0.08

    def row(name, amount):
        return f"{name:<19}{amount:>7.2f}"

    lines = ["48 Orchard Lane", "Open daily 7am - 9pm", "", "14 Mar 2026 10:42   Till 2", "-" * 26]
    lines += [row(*item) for item in ITEMS]
    lines += ["-" * 26, row("Subtotal", subtotal), row("Tax 8%", tax)]
    lines += [f"{'TOTAL':<19}{f'${subtotal + tax:.2f}':>7}", "-" * 26, "Paid by card", ""]
    lines += ["Thank you for shopping!"]
    paper = Image.new("RGB", (560, 1040), "#f6f3ec")
    draw = ImageDraw.Draw(paper)
    draw.text((280, 75), "FERNHILL GROCERY", "#26262b", font("SansMono-Bold", 44), "mm")
    for index, line in enumerate(lines):
        face = font("SansMono-Bold" if line.startswith("TOTAL") else "SansMono", 31)
        draw.text((280, 135 + 42 * index), line, "#303036", face, "mm")
    for x in range(110, 450, 8):
        draw.rectangle((x, 945, x + int(random.integers(1, 6)), 1000), "#303036")
    creases = 1 + 0.014 * noise(paper.size, (2, 7))
    paper = picture(np.asarray(paper) * creases[..., None]).convert("RGBA")
    paper = paper.rotate(1.8, Image.BICUBIC, expand=True)

    size = (900, 1200)
    table = picture(np.array([139, 98, 62]) * (1 + 0.07 * noise(size, (26, 2)))[..., None])
    shadow = Image.new("L", size)
    shadow.paste(paper.getchannel("A"), (164, 84))
    table.paste("#2c1c10", mask=shadow.filter(ImageFilter.GaussianBlur(10)).point(lambda v: v // 2))
    table.paste(paper, (154, 72), paper)
    return photographed(table)


def logo():
    image = Image.new("RGBA", (1536, 1536))
    draw = ImageDraw.Draw(image)
    draw.ellipse((318, 120, 1218, 1020), "#d92b2b")
    draw.polygon([(468, 770), (700, 370), (830, 590), (900, 490), (1068, 770)], "white")
    draw.text((768, 1240), "SUMMIT", "#d92b2b", font("Sans-Bold", 270), "mm")
    return image.resize((512, 512), Image.LANCZOS)


def landscape():
    size = width, height = 1600, 1067
    shore = 690
    y, x = np.mgrid[:height, :width]

    def blend(below, color, amount):
        return below + (np.asarray(color) - below) * np.clip(amount, 0, 1)[..., None]

    sky = [(38, 62, 122), (150, 116, 160), (250, 160, 104), (255, 208, 130)]
    scene = np.dstack([np.interp(y, [0, 230, 430, 600], band) for band in zip(*sky, strict=True)])
    scene = blend(scene, (255, 196, 170), (noise(size, (4, 16)) - 0.5) * 0.4)
    from_sun = np.hypot(x - 1080, y - 385)
    scene = blend(scene, (255, 226, 160), np.exp(-from_sun / 170))
    scene = blend(scene, (255, 252, 232), (44 - from_sun) / 8)
    valley = 1 - 0.8 * np.exp(-(((np.arange(width) - 1080) / 300) ** 2))
    for base, rise, color in [
        (510, 230, (126, 104, 146)),
        (590, 190, (80, 72, 118)),
        (665, 130, (42, 48, 80)),
    ]:
        ridge = base - rise * valley * (1 - 0.3 * np.abs(noise((width, 1), (6, 1), 7)[0]))
        rock = (
            np.array(color)
            * (1 + 0.07 * np.gradient(noise(size, (14, 7), 6), axis=1) * 14)[..., None]
        )
        scene = blend(scene, blend(rock, (214, 156, 150), (y - ridge) / 620), y - ridge)
    image = picture(scene)
    draw = ImageDraw.Draw(image)
    for left in random.integers(0, width, 700):
        tall = random.uniform(0.4, 1) * (14 + abs(left - 1050) / 9)
        for tier in np.linspace(0.15, 1, 7):
            top, half = shore - tall * (1.1 - tier), tall * tier * 0.17
            corners = [(left, top - tall / 4), (left - half, top + 4), (left + half, top + 4)]
            draw.polygon(corners, (14, 26, 32))
    scene = np.asarray(image, float)
    ripple = noise(size, (8, 130), 3) * (y - shore) / 60
    rows = np.clip(shore - (y - shore) * 1.25 + ripple, 0, shore).astype(int)
    lake = scene[rows, np.clip(x + ripple, 0, width - 1).astype(int)] * (0.74, 0.78, 0.86)
    return photographed(picture(np.where((y > shore)[..., None], lake, scene)))


if __name__ == "__main__":
    receipt().save(HERE / "receipt.jpg", quality=72, optimize=True)
    logo().save(HERE / "logo.png", optimize=True)
    landscape().save(HERE / "landscape.jpg", quality=80, optimize=True)
