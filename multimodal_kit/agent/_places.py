"""Binding each `Box` and `Point` that a model writes to its image or page, in the original's units.

A model seldom says which picture it means, so that is worked out from what is beside the place and
what the turn is about. Where that leaves any doubt the model is asked, since a guess would be wrong
in silence.
"""

from collections.abc import Mapping, Sequence

from multimodal_kit.assets import Asset
from multimodal_kit.errors import ToolError
from multimodal_kit.messages import Box, Point, Size

_SLACK = 0.05  # models overshoot an edge a little; more means they used other coordinates
_TINY = 16  # in a smaller image, a place within the first pixel may be meant
_PAGE = 1000, 1000


class CoordinateMapper:
    def __init__(
        self,
        assets: Mapping[str, Asset],
        shown_sizes: Mapping[str, Size],
        current: Sequence[str],
        documents: Sequence[str],
    ) -> None:
        self._assets = {k: it for k, it in assets.items() if it.kind in ("image", "document")}
        self._shown_sizes = shown_sizes
        self._in_view = [self._assets[k] for k in (*documents, *shown_sizes) if k in self._assets]
        self._current = [asset for asset in self._in_view if asset.key in current]

    def to_original(self, place: Point | Box, beside: Sequence[Asset]) -> None:
        """Change a place that was just validated, and that nothing else holds yet."""
        asset = self._subject(place, beside)
        shown, page = self._shown(asset), _page(place, asset)
        xs, ys = (
            (("x",), ("y",)) if isinstance(place, Point) else (("left", "right"), ("top", "bottom"))
        )
        numbers = [getattr(place, name) for name in (*xs, *ys)]
        if (
            min(shown) > _TINY
            and max(numbers) <= 1
            and (len(numbers) > 2 or any(n % 1 for n in numbers))
        ):
            raise ToolError(f"Use {self._scale(asset)}, not fractions.")
        for names, seen, real in zip((xs, ys), shown, _size(asset), strict=True):
            values = [getattr(place, name) for name in names]
            inside = isinstance(place, Point) or (values[0] < seen and values[1] > 0)
            if not (inside and all(-_SLACK <= value / seen <= 1 + _SLACK for value in values)):
                raise ToolError(f"That is outside {asset.key}. Use {self._scale(asset)}.")
            for name, value in zip(names, values, strict=True):
                vars(place)[name] = min(max(value, 0), seen) * real / seen
        vars(place).update(image=asset.key, page=page)

    def _subject(self, place: Point | Box, beside: Sequence[Asset]) -> Asset:
        if place.image is None:
            # A page number rules out a plain image, unless nothing else is there to be meant.
            paged = [
                [a for a in group if _has_pages(a)]
                for group in (beside, self._current, self._in_view)
            ]
            if place.page is not None and not beside and any(paged):
                likely = next(filter(None, paged))
            elif beside:
                return (paged[0] if place.page is not None and paged[0] else beside)[0]
            else:
                likely = self._current or self._in_view
            # Among images of one size it makes no difference which is meant.
            kinds = {a.key if _has_pages(a) else (_size(a), self._shown(a)) for a in likely}
            if len(kinds) == 1:
                return likely[-1]
        elif (key := place.image.removeprefix("asset:")) in self._assets:
            return self._assets[key]
        raise ToolError(
            f"Set `image` to the key of the image or document that is meant: {', '.join(self._assets)}."
        )

    def _shown(self, asset: Asset) -> Size:
        """The size that an image's label gave."""
        if asset.kind == "document":
            return _PAGE
        return self._shown_sizes.get(asset.key, self._shown_sizes.get("*", _size(asset)))

    def _scale(self, asset: Asset) -> str:
        if asset.kind == "document" or "*" in self._shown_sizes:
            return "numbers from 0 to 1000"
        return "pixels within {}x{}".format(*self._shown(asset))


def _size(asset: Asset) -> Size:
    return _PAGE if asset.kind == "document" else (asset.info.width or 1, asset.info.height or 1)


def _has_pages(asset: Asset) -> bool:
    return asset.kind == "document" or (asset.info.pages or 1) > 1


def _page(place: Point | Box, asset: Asset) -> int | None:
    """The checked page number, or `None` in a plain image."""
    count = asset.info.pages or 1
    if not _has_pages(asset):
        if (place.page or 1) > 1:
            raise ToolError(
                f"{asset.key} is an image with no pages. Set `image` to a document's key."
            )
        return None
    page = 1 if place.page is None and (count == 1 or asset.kind == "image") else place.page
    if page is None or not 1 <= page <= count:
        raise ToolError(f"Set `page` to a page of {asset.key}, from 1 to {count}.")
    return page
