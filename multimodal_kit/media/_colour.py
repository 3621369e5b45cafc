"""Turn pixels of any mode into those that a viewer shows."""

from io import BytesIO
from typing import cast

from PIL import Image, ImageFilter, ImageMath

_WHITE, _GREY, _DARK = 255, 128, 32


def eight_bit(image: Image.Image) -> Image.Image:
    """The image as L, RGB, RGBA or CMYK, still in its own colour space."""
    if image.mode.startswith(("I", "F")):
        return _levels(image)
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        mode = "RGBA"
    else:
        mode = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    return image if image.mode == mode else image.convert(mode)


def _levels(image: Image.Image) -> Image.Image:
    """Deep greys on their customary scale if they use it, else stretched to show what is there."""
    values = image.convert("F") if image.mode in ("I", "F") else image.convert("I").convert("F")
    if image.mode == "F":  # gaps in measured data are NaN or infinite
        finite = ImageMath.lambda_eval(lambda a: a["equal"](a["v"] - a["v"], 0) * 255, v=values)
        values = Image.composite(values, Image.new("F", values.size), finite.convert("L"))
    low, high = cast(tuple[float, float], values.getextrema())
    if low >= 0 and image.mode == "F" and high <= 1.01:
        low, high = 0, 1
    elif low >= 0 and image.mode in ("I", "F") and high <= 255:
        low, high = 0, 255
    elif low >= 0 and image.mode != "F" and (4095 < high <= 65535 or low == high):
        low, high = 0, 65535
    scale = 255 / (high - low or 1)
    return values.point(lambda value: value * scale + (0.5 - low * scale)).convert("L")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An `eight_bit` image as L, RGB or RGBA in sRGB."""
    if profile:
        from PIL import ImageCms

        try:
            source = ImageCms.ImageCmsProfile(BytesIO(profile))
            if not (source.profile.profile_description or "").startswith("sRGB"):
                mode = "RGBA" if image.mode == "RGBA" else "RGB"
                target = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, source, target, outputMode=mode) or image
        except (OSError, ImageCms.PyCMSError):
            pass  # viewers, too, ignore a profile that is broken or is for other channels
    return image.convert("RGB") if image.mode == "CMYK" else image


def flatten(image: Image.Image) -> Image.Image:
    """Put an RGBA image on a background against which all of it can be seen."""
    if image.mode != "RGBA":
        return image
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return image.convert("RGB")
    flat = Image.new("RGB", image.size, (_background(image),) * 3)
    flat.paste(image, mask=alpha)
    return flat


def _background(image: Image.Image) -> int:
    """White, unless that would swallow shapes. Only their outlines touch the background."""
    small = image.reduce(max(1, round((image.width * image.height) ** 0.5 / 500)))
    outline = small.getchannel("A").filter(ImageFilter.FIND_EDGES).point(lambda v: 255 * (v > 16))
    inner = (1, 1, max(1, small.width - 1), max(1, small.height - 1))  # the filter skips the rim
    tones = small.convert("L").crop(inner).histogram(outline.crop(inner))
    few = sum(tones) / 200
    if sum(tones[220:]) <= few:
        return _WHITE
    return _DARK if sum(tones[:90]) <= few else _GREY
