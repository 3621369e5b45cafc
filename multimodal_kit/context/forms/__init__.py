"""The forms in which each kind of asset can reach a model, best first."""

from multimodal_kit.context.forms.image import pixels_cost, show_image
from multimodal_kit.context.forms.showing import Ask, Cost, Showing

__all__ = ["Ask", "Cost", "Showing", "known_cost", "show"]


def known_cost(ask: Ask) -> Cost | None:
    """The cost of a showing, where that is known without making it."""
    return pixels_cost(ask) if ask.asset.kind == "image" else None


async def show(ask: Ask) -> Showing:
    """Raises `UnsupportedMediaError` if there is no way."""
    if ask.asset.kind == "image":
        return await show_image(ask)
    if ask.asset.kind == "document":
        from multimodal_kit.context.forms.document import show_document

        return await show_document(ask)
    from multimodal_kit.context.forms.recording import show_recording

    return await show_recording(ask)
