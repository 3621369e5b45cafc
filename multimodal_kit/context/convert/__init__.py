"""The forms in which each kind of asset can reach a model, best first."""

from multimodal_kit.context.convert.base import ConversionRequest, ConvertedMedia, Cost
from multimodal_kit.context.convert.image import pixels_cost, show_image

__all__ = ["ConversionRequest", "ConvertedMedia", "Cost", "known_cost", "show"]


def known_cost(request: ConversionRequest) -> Cost | None:
    """The cost of a showing, where that is known without making it."""
    return pixels_cost(request) if request.asset.kind == "image" else None


async def show(request: ConversionRequest) -> ConvertedMedia:
    """Raises `UnsupportedMediaError` if there is no way."""
    if request.asset.kind == "image":
        return await show_image(request)
    if request.asset.kind == "document":
        from multimodal_kit.context.convert.document import show_document

        return await show_document(request)
    from multimodal_kit.context.convert.recording import show_recording

    return await show_recording(request)
