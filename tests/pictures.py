"""Small pictures, and ways to read a request, for tests of any area."""

import io

from PIL import Image


def picture(color="red", size=(64, 48), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, color).save(file, format)
    return file.getvalue()


def numbered(number, size=(64, 48)):
    """A picture whose bytes differ from every other number's."""
    return picture((number % 256, number // 256, 7), size)


def opened(attachment):
    return Image.open(io.BytesIO(attachment.data))


def text_of(request):
    return "\n".join(message.text for message in request.messages)


def last_result(request):
    return request.messages[-1].tool_results[0]
