import base64
import struct
import subprocess
import sys
import tracemalloc
import zlib
from io import BytesIO
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

from multimodal_kit import media
from multimodal_kit.errors import MediaError, MediaLimitError, MissingExtraError
from multimodal_kit.limits import Limits
from multimodal_kit.messages import IMAGE_TYPES
from tests.media import fixtures as make
from tests.media.fixtures import BLUE, GREEN, RED, YELLOW, saved

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]


def inspect(data, **options):
    return media.inspect(BytesIO(data), **options)


def render(data, region=None, size=None, types=IMAGE_TYPES, max_bytes=10**7, page=1):
    found = inspect(data)
    cut = media.Cut(region, size or (found.width, found.height))
    return media.render_image(data, [cut], types=types, max_bytes=max_bytes, page=page)[0]


def seen(data, **options):
    return Image.open(BytesIO(render(data, **options).data)).convert("RGB")


def near(colour):
    return pytest.approx(colour, abs=16)


def corners(image):
    return [
        near(image.getpixel((image.width * x // 4, image.height * y // 4)))
        for y in (1, 3)
        for x in (1, 3)
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_content_beats_the_name(format):
    data = saved(make.quadrants(), format)
    found = inspect(data, filename="notes.txt", mime_type="audio/wav")
    assert (found.kind, found.width, found.height) == ("image", 120, 80)
    assert found.mime_type == "image/" + format.lower().replace("heif", "heic")
    assert corners(seen(data)) == [RED, GREEN, BLUE, YELLOW]
    assert corners(media.open_image(data)) == [RED, GREEN, BLUE, YELLOW]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_turned_pictures_are_upright_and_anonymous(format, orientation):
    data = make.phone_photo(make.quadrants(), orientation, format)
    assert (inspect(data).width, inspect(data).height) == (120, 80)
    assert corners(media.open_image(data)) == [RED, GREEN, BLUE, YELLOW]
    assert corners(seen(data, size=(30, 20))) == [RED, GREEN, BLUE, YELLOW]
    assert corners(seen(data, region=(70, 4, 116, 30), size=(23, 13))) == [GREEN] * 4
    assert b"SecretCam" not in render(data).data


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.95])
def test_a_cut_off_image_is_refused(format, kept):
    data = saved(make.photo((200, 150)), format)
    with pytest.raises(MediaError, match="cut off"):
        inspect(data[: int(len(data) * kept)])


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_file_cut_off_in_a_later_frame_is_refused(format):
    first, *rest = (make.photo((100, 80), seed) for seed in range(3))
    data = saved(first, format, save_all=True, append_images=rest)
    with pytest.raises(MediaError, match="cut off"):
        inspect(data[: len(data) * 9 // 10])


SAMPLES = [saved(make.photo((64, 48)), format) for format in FORMATS[:6]]


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(SAMPLES), st.integers(0, 900), st.binary(min_size=1, max_size=8))
def test_what_passes_inspection_can_be_rendered(data, at, junk):
    data = data[:at] + junk + data[at + len(junk) :]
    try:
        found = inspect(data, limits=Limits(max_pixels=10**6))
    except MediaError:
        return
    assert found.kind != "image" or render(data, size=(8, 8)).width == 8


def test_refusals_name_their_cause():
    data = saved(make.quadrants())
    with pytest.raises(MediaError, match="empty"):
        inspect(b"")
    with pytest.raises(MediaError, match="image/jpeg"):
        inspect(b"<html>Link expired</html>", filename="photo.JPG")
    for setting in ("max_pixels", "max_bytes", "max_decoded_bytes"):
        with pytest.raises(MediaLimitError, match=setting):
            inspect(data, limits=Limits(**{setting: 100}))
    with pytest.raises(MediaError, match="no page 2"):
        media.open_image(data, page=2)
    with pytest.raises(MediaError, match="120x80"):
        render(data, region=(200, 0, 300, 50))


def test_our_pixel_limit_applies_and_not_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert render(saved(make.quadrants(), "JPEG")).width == 120
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_missing_decoder_names_its_extra(monkeypatch):
    data = saved(make.quadrants(), "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingExtraError, match="heic"):
        inspect(data)


@pytest.mark.parametrize("inks", [["black"], ["white"], ["black", "white"]])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_ground_stays_visible(inks, mode):
    image = Image.new("RGBA", (200, 100))
    for row, ink in enumerate(inks):
        ImageDraw.Draw(image).rectangle((20, 20 + 40 * row, 180, 24 + 40 * row), ink)
    data = saved(image.convert(mode))
    shown = seen(data).convert("L")
    for row in range(len(inks)):
        assert abs(shown.getpixel((100, 22 + 40 * row)) - shown.getpixel((5, 5))) > 100
    assert media.open_image(data).getpixel((5, 5))[3] == 0


@pytest.mark.parametrize(
    ("mode", "values"),
    [
        ("I;16", [0, 32896, 65535]),
        ("I;16B", [0, 32896, 65535]),
        ("I;16", [0, 2048, 4095]),
        ("I", [-500, 0, 500]),
        ("F", [0, 0.5, 1]),
        ("F", [float("nan"), 500, 1000]),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(mode, values):
    image = Image.new(mode, (3, 1))
    for x, value in enumerate(values):
        image.putpixel((x, 0), value)
    shown = seen(media.encode_image(image))
    assert [shown.getpixel((x, 0))[0] for x in range(3)] == pytest.approx([0, 128, 255], abs=1)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    image = Image.new("RGB", (8, 8), RED)
    assert corners(seen(saved(image, icc_profile=swapped))) == [BLUE] * 4
    assert corners(media.open_image(saved(image, icc_profile=swapped))) == [BLUE] * 4
    assert corners(seen(saved(image, icc_profile=b"junk"))) == [RED] * 4


def test_cmyk_mpo_and_broken_exif_show_as_in_a_viewer():
    image = make.quadrants()
    for data in (
        saved(image.convert("CMYK"), "JPEG"),
        saved(image, "MPO", save_all=True, append_images=[make.photo()]),
        saved(image, "JPEG", exif=b"Exif\0\0nonsense" + struct.pack("I", 9)),
        saved(image, "JPEG", progressive=True) + b"a motion photo's video",
    ):
        assert (inspect(data).mime_type, inspect(data).frames) == ("image/jpeg", None)
        assert corners(seen(data)) == [RED, GREEN, BLUE, YELLOW]


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"I;16N"}))
def test_an_image_in_any_mode_can_be_stored(mode):
    data = media.encode_image(Image.new(mode, (5, 4)))
    assert media.open_image(data).size == seen(data).size == (5, 4)


def test_storing_a_pil_image_is_lossless_and_upright():
    image = make.photo((50, 40))
    assert media.open_image(media.encode_image(image)).tobytes() == image.tobytes()
    turned = Image.open(BytesIO(make.phone_photo(make.quadrants())))
    assert corners(seen(media.encode_image(turned))) == [RED, GREEN, BLUE, YELLOW]


def test_pages_and_frames_are_counted_and_chosen():
    assert inspect(make.animation()).frames == 3
    tiff = make.animation(format="TIFF")
    assert (inspect(tiff).pages, inspect(tiff).frames) == (3, None)
    assert corners(seen(tiff, page=3)) == [BLUE] * 4


def test_photographs_go_as_jpeg_and_screenshots_stay_lossless():
    assert render(saved(make.photo())).mime_type == "image/jpeg"
    assert render(saved(make.photo().convert("L"))).mime_type == "image/jpeg"
    tall = make.screenshot((400, 3000))
    tile = seen(saved(tall), region=(0, 1000, 400, 2000), size=(400, 1000))
    assert tile.tobytes() == tall.crop((0, 1000, 400, 2000)).tobytes()


@pytest.mark.parametrize("mime_type", ["image/jpeg", "image/png", "image/webp"])
def test_the_byte_limit_is_measured_as_base64(mime_type):
    result = render(saved(make.photo()), types={mime_type}, max_bytes=4000)
    assert len(base64.b64encode(result.data)) <= 4000
    assert result.mime_type == mime_type
    assert Image.open(BytesIO(result.data)).size == (result.width, result.height)


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ('viewBox="0 0 200 100"', (1024, 512)),
        ('width="100%" height="100%" viewBox="0,0,200,100"', (1024, 512)),
        ('width="20in" height="10in"', (1920, 960)),
        ('width="900000" height="900000"', (4000, 4000)),
    ],
)
def test_an_svg_has_a_useful_size(attributes, size):
    data = make.svg(f'<rect width="100%" height="100%" fill="rgb{RED}"/>', attributes)
    image = media.open_image(b'<?xml version="1.0"?>\n<!-- logo -->\n' + data)
    assert (image.size, image.getpixel((9, 9))[:3]) == (size, RED)


@pytest.mark.parametrize("font", ["", "sans-serif", "monospace", "No Such Font"])
def test_svg_text_is_drawn_in_whatever_font_there_is(font):
    family = f'font-family="{font}"' if font else ""
    assert media.open_image(make.svg(f'<text y="50" {family}>Hello</text>')).getbbox()


def test_an_svg_shows_embedded_pictures_but_no_local_file(tmp_path):
    def linking(link):
        return make.svg(f'<image width="200" height="100" xlink:href="{link}"/>')

    def embedding(mime_type, data):
        return linking(f"data:{mime_type};base64,{base64.b64encode(data).decode()}")

    path = tmp_path / "private.png"
    path.write_bytes(saved(make.quadrants()))
    assert media.open_image(embedding("image/png", path.read_bytes())).getbbox()
    for data in (
        linking(path),
        embedding("image/svg+xml", linking(path)),
        make.svg(
            f'<filter id="f"><feImage href="{path}"/></filter>'
            '<rect width="99" height="99" filter="url(#f)"/>'
        ),
    ):
        assert media.open_image(data).getbbox() is None


def test_importing_the_package_loads_no_decoder():
    code = "import sys; from multimodal_kit.media import Cut; print('PIL' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("stored", "dpi", "size"),
    [((408, 294), (204, 98), (408, 612)), ((204, 612), (204, 408), (408, 612))],
)
def test_a_fax_has_the_shape_of_its_paper(stored, dpi, size):
    page = make.quadrants(stored)
    data = saved(page, "TIFF", dpi=dpi, save_all=True, append_images=[page])
    assert (inspect(data).width, inspect(data).height) == media.open_image(data).size == size
    assert corners(seen(data)) == [RED, GREEN, BLUE, YELLOW]
    assert corners(seen(data, page=2)) == [RED, GREEN, BLUE, YELLOW]


def test_a_tiff_page_of_another_shape_is_not_squeezed():
    wide = make.quadrants((400, 200))
    data = saved(make.quadrants((200, 400)), "TIFF", save_all=True, append_images=[wide])
    page = seen(data, page=2)
    colours = [page.getpixel(at) for at in ((50, 25), (150, 75), (100, 300))]
    assert colours == [near(RED), near(YELLOW), near((255, 255, 255))]


def test_svg_text_is_drawn_on_a_machine_with_no_fonts():
    script = """
import functools, sys, resvg_py
from PIL import ImageFont
from multimodal_kit import media

sys.frozen = True  # so that it is drawn in this process

def only_from_bytes(font, *args, load=ImageFont.truetype, **options):
    if isinstance(font, str):
        raise OSError("no such font")
    return load(font, *args, **options)

ImageFont.truetype = only_from_bytes
resvg_py.svg_to_bytes = functools.partial(resvg_py.svg_to_bytes, skip_system_fonts=True)
assert media.open_image(sys.stdin.buffer.read()).getbbox()
"""
    drawing = make.svg('<text y="50" font-family="Helvetica">Hello</text>')
    subprocess.run([sys.executable, "-c", script], input=drawing, check=True)


def test_a_48_megapixel_photo_is_measured_shrunk_and_cut_upright():
    data = make.phone_photo(make.quadrants((6000, 8000)))
    assert (inspect(data).width, inspect(data).height) == (6000, 8000)
    assert seen(data, size=(600, 800)).getpixel((450, 200)) == near(GREEN)
    detail = seen(data, region=(2900, 3900, 3100, 4100), size=(200, 200))
    assert [detail.getpixel(at) for at in ((80, 80), (120, 120))] == [near(RED), near(YELLOW)]


def png_file(width, height, stream, chunk_size):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    pieces = [stream[at : at + chunk_size] for at in range(0, len(stream), chunk_size)]
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    body = b"".join(chunk(b"IDAT", piece) for piece in [b"", *pieces])
    return b"\x89PNG\r\n\x1a\n" + head + body + chunk(b"IEND", b"")


@pytest.mark.parametrize("seed", range(40))
def test_a_png_has_pillows_own_pixels_however_it_is_compressed_and_chunked(seed):
    random = Random(seed)
    width, height = random.randint(1, 400), random.randint(1, 200)
    noise = random.choice([0, 0.1, 1])
    rows = b"".join(
        bytes([random.randrange(5)]) + random.randbytes(int(3 * width * noise)).ljust(3 * width)
        for _ in range(height)
    )
    stream = zlib.compress(rows, random.choice([0, 1, 9]), random.choice([9, 15]))
    chunk_size = max(random.choice([1, 7, 8192, 10**6]), len(stream) // 2000)
    data = png_file(width, height, stream, chunk_size)
    assert media.open_image(data).tobytes() == Image.open(BytesIO(data)).tobytes()
    with pytest.raises(MediaError, match="cut off or damaged"):
        media.open_image(png_file(width, height, stream[: len(stream) // 2], chunk_size))


def test_a_png_that_inflates_far_past_its_size_takes_no_more_memory_than_its_picture():
    data = png_file(2, 2, zlib.compress(bytes(50_000_000), 1), 10**6)
    tracemalloc.start()
    try:
        assert media.open_image(data).tobytes() == bytes(12)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", ["PNG", "HEIF"])
def test_an_hdr_photo_is_tone_mapped(format):
    paper_white, notes = Image.new("RGB", (64, 64), (148,) * 3), PngImagePlugin.PngInfo()
    notes.add(b"cICP", bytes([9, 16, 0, 1]))
    as_hdr = {
        "PNG": {"pnginfo": notes},
        "HEIF": {"transfer_characteristics": 16, "color_primaries": 9},
    }
    data = saved(paper_white, format, **as_hdr[format])
    for image in seen(data), media.open_image(data):
        assert corners(image) == [(242, 242, 242)] * 4
    assert corners(seen(saved(paper_white, format))) == [(148, 148, 148)] * 4


def dng(photo, orientation=1):
    """As cameras write it: a grey thumbnail first, and the sensor's mosaic in a sub-directory."""
    width, height = photo.size
    mosaic = np.asarray(photo)[..., 1].astype("<u2")
    mosaic[::2, ::2], mosaic[1::2, 1::2] = (
        np.asarray(photo)[::2, ::2, 0],
        np.asarray(photo)[1::2, 1::2, 2],
    )

    def directory(tags):
        kinds = {bytes: 1, tuple: 3, int: 4}
        entries = b""
        for tag, value in sorted(tags.items()):
            body = {
                1: bytes,
                3: lambda v: struct.pack(f"<{len(v)}H", *v),
                4: struct.Struct("<I").pack,
            }
            kind = kinds[type(value)]
            count = 1 if kind == 4 else len(value)
            entries += struct.pack("<HHI4s", tag, kind, count, body[kind](value))
        return (struct.pack("<H", len(tags)) + entries + bytes(4)).ljust(292, b"\0")

    small = {254: 1, 256: 16, 257: 12, 258: (8,), 259: (1,), 262: (1,), 273: 592, 279: 192}
    small |= {274: (orientation,), 330: 300, 50706: b"\1\4\0\0"}
    full = {254: 0, 256: width, 257: height, 258: (16,), 259: (1,), 262: (32803,), 273: 784}
    full |= {277: (1,), 279: mosaic.nbytes, 33421: (2, 2), 33422: b"\0\1\1\2", 50717: 255}
    return (
        b"II*\0\x08\0\0\0" + directory(small) + directory(full) + b"\x80" * 192 + mosaic.tobytes()
    )


@pytest.mark.parametrize(("orientation", "size", "first"), [(1, (240, 160), 0), (6, (160, 240), 2)])
def test_a_raw_file_shows_its_photo_and_not_its_thumbnail(orientation, size, first):
    data = dng(make.quadrants((240, 160)), orientation)
    found = inspect(data)
    assert (found.kind, found.mime_type, (found.width, found.height)) == (
        "image",
        "image/x-dcraw",
        size,
    )
    colour = seen(data).getpixel((30, 30))
    assert colour.index(max(colour)) == first


def test_a_raw_file_that_cannot_be_developed_is_only_a_file(monkeypatch):
    data = dng(make.quadrants((240, 160)))
    assert inspect(data[:900]).kind == "file"
    monkeypatch.setitem(sys.modules, "rawpy", None)
    assert inspect(data).kind == "file"


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    "image", [make.screenshot((301, 200)), Image.linear_gradient("L"), make.quadrants((1, 9))]
)
def test_each_tile_of_a_graphic_keeps_its_exact_pixels(image, mode):
    image, third = image.convert(mode), image.height // 3
    regions = [(0, top, image.width, top + third) for top in (0, third, 2 * third)]
    cuts = [media.Cut(region, (image.width, third)) for region in regions]
    tiles = media.render_image(saved(image), cuts, types=IMAGE_TYPES, max_bytes=10**7)
    for tile, region in zip(tiles, regions, strict=True):
        Image.open(BytesIO(tile.data)).verify()
        assert Image.open(BytesIO(tile.data)).tobytes() == image.crop(region).tobytes()
