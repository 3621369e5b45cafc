"""Serving the viewer, and reading its pages in a browser."""

from multimodal_kit.web.viewer import EVERYONE, Access, Viewer
from tests.interop.hosting import hosted


def viewing(store, **options):
    return hosted(lambda url: Viewer(store, access=lambda request: Access(EVERYONE), **options))


async def loaded(picture):
    """A picture's own size, once the browser has decoded it."""
    await picture.scroll_into_view_if_needed()
    script = "async img => (await img.decode(), [img.naturalWidth, img.naturalHeight])"
    return tuple(await picture.evaluate(script))


async def pixel(picture, x, y):
    """The red, green, blue and alpha that the browser has for a point of a picture."""
    await loaded(picture)
    script = """(img, [x, y]) => {
        const pen = new OffscreenCanvas(1, 1).getContext("2d");
        pen.drawImage(img, -x, -y);
        return [...pen.getImageData(0, 0, 1, 1).data];
    }"""
    return tuple(await picture.evaluate(script, [x, y]))
