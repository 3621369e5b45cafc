import io
import random
from base64 import urlsafe_b64decode
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from starlette.applications import Starlette
from starlette.routing import Route

from multimodal_kit import Media, Store
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.web.serving import Signer, media_response
from tests.storage.backends import backend_fixture

MEDIA = Path(__file__).parents[2] / "examples" / "media"
NOISE = b"\0\1\2" + random.Random(1).randbytes(1_300_000)
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>1</script></svg>'
backend = backend_fixture(["memory", "encrypted folder", "encrypted servers"])


async def fetch(asset, headers=None, method="GET", **options):
    async def serve(request):
        return await media_response(request, asset, **options)

    transport = httpx.ASGITransport(Starlette(routes=[Route("/", serve)]))
    async with httpx.AsyncClient(transport=transport) as client:
        return await client.request(method, "http://test/", headers=headers)


async def stored(source, **options):
    return await Store().session("s", user="u").assets.add(Media(source, **options))


async def test_ranges_give_exactly_their_bytes_from_copies_and_references(backend, tmp_path):
    assets = backend.open().session("s", user="u").assets
    (tmp_path / "noise").write_bytes(NOISE)
    for asset in await assets.add_all([NOISE, Media.reference(tmp_path / "noise")]):
        for asked, status, expected in [
            ("", 200, NOISE),
            ("bytes=0-0", 206, NOISE[:1]),
            ("bytes=524000-1050000", 206, NOISE[524000:1050001]),
            ("bytes=1200000-", 206, NOISE[1200000:]),
            ("bytes=1200000-9999999", 206, NOISE[1200000:]),
            ("bytes=-7", 206, NOISE[-7:]),
            ("bytes=0-1,5-6", 200, NOISE),
            ("bytes=-", 200, NOISE),
            ("bytes=-0", 416, b""),
            ("bytes=9999999-", 416, b""),
        ]:
            got = await fetch(asset, {"range": asked})
            assert (got.status_code, got.content) == (status, expected), asked
            assert int(got.headers["content-length"]) == len(expected)


async def test_conditional_and_head_requests():
    asset = await stored(NOISE)
    head = await fetch(asset, method="HEAD")
    assert (head.content, head.headers["content-length"]) == (b"", str(len(NOISE)))
    assert (await fetch(asset, {"if-none-match": head.headers["etag"]})).status_code == 304
    assert (await fetch(asset, {"range": "bytes=0-1", "if-range": '"old"'})).status_code == 200


@pytest.mark.parametrize(
    ("data", "mime_type"),
    [(SVG, None), (b"<script>1</script>", "text/html"), (b"\0<a/>", "image/made-up+xml")],
)
async def test_what_could_run_as_a_page_is_only_ever_a_download(data, mime_type):
    got = await fetch(await stored(data, mime_type=mime_type))
    assert got.content == data
    assert got.headers["content-type"] == "application/octet-stream"
    assert got.headers["content-disposition"].startswith("attachment")
    assert got.headers["x-content-type-options"] == "nosniff"


async def test_a_file_name_stays_inside_its_header():
    got = await fetch(await stored(MEDIA / "logo.png", filename='é"\r\nx: y;\u202e.png'))
    expected = "inline; filename*=UTF-8''%C3%A9%22__x%3A%20y%3B_.png"
    assert got.headers["content-disposition"] == expected


@pytest.mark.parametrize("source", ["landscape.jpg", "scan.pdf", "video.mp4", SVG])
async def test_thumbnails_are_plain_pictures(source):
    asset = await stored(MEDIA / source if isinstance(source, str) else source)
    picture = Image.open(io.BytesIO((await fetch(asset, thumbnail=64)).content))
    assert picture.format in ("JPEG", "PNG")
    assert max(picture.size) <= 64
    assert (await fetch(asset, thumbnail=64, page=99)).status_code == 404


async def test_a_recording_has_no_thumbnail():
    assert (await fetch(await stored(MEDIA / "voice_note.ogg"), thumbnail=64)).status_code == 404


@given(st.lists(st.text()), st.integers(0), st.characters())
def test_a_token_gives_its_claims_only_while_it_is_unchanged(claims, place, letter):
    signer = Signer("s" * 32)
    token = signer.sign(claims, 60)
    place %= len(token)
    changed = token[:place] + letter + token[place + 1 :]
    assert signer.verify(changed) == (claims if changed == token else None)
    assert signer.verify(token) == claims
    assert Signer("t" * 32).verify(token) is None
    assert signer.verify(signer.sign(claims, -1)) is None


def test_a_short_secret_is_refused():
    with pytest.raises(ConfigurationError, match="16 random bytes"):
        Signer("password")


def test_a_token_does_not_show_its_claims():
    token = Signer("s" * 32).sign(["alice@example.com"], 60)
    assert not any(b"alice" in urlsafe_b64decode(part + "==") for part in token.split("."))
