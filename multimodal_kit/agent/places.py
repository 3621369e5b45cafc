"""From the pixels that a model was shown to the original's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from multimodal_kit.assets import Asset, AssetRegistry, ImageAsset
from multimodal_kit.errors import ToolError
from multimodal_kit.messages import Box, Point, Size

_SLACK = 0.05  # models overshoot an edge a little; more means they used other coordinates
_TINY = 16  # in a smaller image, a place within the first pixel may be meant


@dataclass(frozen=True)
class Places:
    images: Mapping[str, ImageAsset]
    shown_sizes: Mapping[str, Size]
    likely: Sequence[str]
    """The images that a place may be in when nothing says which."""

    @classmethod
    async def of(
        cls,
        registry: AssetRegistry,
        shown_sizes: Mapping[str, Size],
        current: Sequence[str],
        named: Mapping[str, Asset],
    ) -> Self:
        assets = {**await registry.find(shown_sizes), **named}
        images = {key: asset for key, asset in assets.items() if isinstance(asset, ImageAsset)}
        shown = [key for key in shown_sizes if key in images]
        return cls(images, shown_sizes, [key for key in shown if key in current] or shown)

    def to_original(self, place: Point | Box, beside: ImageAsset | None) -> None:
        """Change a place that was just validated, and that nothing else holds yet."""
        image = self._image(place.image, beside)
        shown = self._shown(image)
        xs, ys = (
            (("x",), ("y",)) if isinstance(place, Point) else (("left", "right"), ("top", "bottom"))
        )
        numbers = [getattr(place, name) for name in (*xs, *ys)]
        if (
            min(shown) > _TINY
            and max(numbers) <= 1
            and (len(numbers) > 2 or any(n % 1 for n in numbers))
        ):
            raise ToolError(f"Use pixels within {shown[0]}x{shown[1]}, not fractions.")
        for names, seen, real in zip((xs, ys), shown, (image.width, image.height), strict=True):
            values = [getattr(place, name) for name in names]
            inside = isinstance(place, Point) or (values[0] < seen and values[1] > 0)
            if not (inside and all(-_SLACK <= value / seen <= 1 + _SLACK for value in values)):
                raise ToolError(
                    f"That is outside {image.key}. Use pixels within {shown[0]}x{shown[1]}."
                )
            for name, value in zip(names, values, strict=True):
                vars(place)[name] = min(max(value, 0), seen) * real / seen
        vars(place)["image"] = image.key

    def _image(self, key: str | None, beside: ImageAsset | None) -> ImageAsset:
        if key is not None and key in self.images:
            return self.images[key]
        if key is None and beside:
            return beside
        likely = [self.images[name] for name in self.likely]
        if key is None and len({(i.width, i.height, self._shown(i)) for i in likely}) == 1:
            return likely[-1]
        raise ToolError(
            f"Set `image` to the key of the image that is meant: {', '.join(self.images)}."
        )

    def _shown(self, image: ImageAsset) -> Size:
        """The size that the image's label gave."""
        return self.shown_sizes.get(image.key, (image.width, image.height))
