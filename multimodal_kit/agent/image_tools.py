"""Ready-made tools that make and edit images."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack
from weakref import WeakKeyDictionary

from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.tools import Tool, ToolOptions, tool
from multimodal_kit.assets import ImageAsset, Media
from multimodal_kit.errors import ConfigurationError, MultimodalKitError, ToolError
from multimodal_kit.messages import Attachment, Box
from multimodal_kit.protocols import ImageGenerator
from multimodal_kit.sessions import Turn
from multimodal_kit.usage import Usage

MaskMarks = Literal["white", "black", "transparent", "painted"]
_MAX_DESCRIPTION = 200


def image_tools(
    generators: ImageGenerator | Mapping[str, ImageGenerator], **options: Unpack[ToolOptions]
) -> list[Tool]:
    """`generate_image` and `edit_image`. Given several generators, the model picks one by name.

    The first is the default. `options`, such as `needs_approval`, apply to both tools.
    """
    named = dict(generators) if isinstance(generators, Mapping) else {"default": generators}
    if not named or not all(hasattr(each, "generate_image") for each in named.values()):
        raise ConfigurationError("image_tools takes an image generator, or a dict of them by name.")
    studio = _Studio(named)
    options.setdefault("paid", True)
    return [
        _offer(work, list(named), options) for work in (studio.generate_image, studio.edit_image)
    ]


def _offer(function: Any, names: list[str], options: ToolOptions) -> Tool:
    if len(names) == 1:
        return tool(partial(function, generator=names[0]), **options)
    schema = tool(function).spec.parameters
    properties = {**schema["properties"], "generator": {"type": "string", "enum": names}}
    choosing: ToolOptions = {**options, "parameters": {**schema, "properties": properties}}
    return tool(function, **choosing)


class _Studio:
    def __init__(self, generators: Mapping[str, ImageGenerator]) -> None:
        self._generators = generators
        self._unanswered = WeakKeyDictionary[Turn, set[str]]()

    async def generate_image(
        self,
        run: RunContext,
        prompt: str,
        aspect_ratio: str | None = None,
        generator: str | None = None,
    ) -> list[str | Media]:
        """Make a new image from a description.

        Args:
            aspect_ratio: Such as 16:9.
        """
        return await self._make(run, self._name(generator), prompt, [], None, aspect_ratio)

    async def edit_image(
        self,
        run: RunContext,
        image: ImageAsset,
        prompt: str,
        references: list[ImageAsset] | None = None,
        mask: ImageAsset | Box | None = None,
        mask_marks: MaskMarks | None = None,
        aspect_ratio: str | None = None,
        generator: str | None = None,
    ) -> list[str | Media]:
        """Make a changed copy of an image.

        Args:
            references: Other images to draw on.
            mask: A box, or an image that is white or transparent where the change goes.
            mask_marks: Only if the mask shows that area otherwise.
        """
        name = self._name(generator)
        images = [Attachment(await x.read(), x.mime_type) for x in (image, *(references or ()))]
        if isinstance(mask, Box):
            drawn, mask_marks = await asyncio.to_thread(_drawn, mask, image), "white"
        else:
            drawn = await mask.read() if mask else None
        fitted, hole = await asyncio.to_thread(
            _prepared, self._generators[name], images, drawn, mask_marks
        )
        # Whatever the order of the arguments, only what was edited is superseded.
        replaces = image if image.info.tool else None
        return await self._make(run, name, prompt, fitted, hole, aspect_ratio, replaces)

    def _name(self, chosen: str | None) -> str:
        if chosen and chosen not in self._generators:
            raise ToolError(f"The generators are {', '.join(self._generators)}.")
        return chosen or next(iter(self._generators))

    async def _make(
        self,
        run: RunContext,
        name: str,
        prompt: str,
        images: Sequence[Attachment],
        mask: Attachment | None,
        aspect_ratio: str | None,
        replaces: ImageAsset | None = None,
    ) -> list[str | Media]:
        generator, unanswered = self._generators[name], self._unanswered.setdefault(run.turn, set())
        if name in unanswered:
            raise ToolError(
                "This generator left a call unanswered, which may have been billed, so it is not "
                "called again in this turn. Tell the user."
            )
        try:
            made = await generator.generate_image(
                prompt, images=images, mask=mask, aspect_ratio=aspect_ratio
            )
        except BaseException as error:
            if used := _billed(generator, error):
                run.charge(used)
                if used.estimated_calls:
                    unanswered.add(name)
            raise
        run.charge(made.usage)
        results = [
            Media(
                image.data,
                mime_type=image.mime_type,
                description=prompt[:_MAX_DESCRIPTION],
                metadata={"generator": generator.id},
                replaces=replaces,
            )
            for image in made.media
        ]
        return [made.text, *results] if made.text else [*results]


def _drawn(box: Box, image: ImageAsset) -> bytes | None:
    """The box as a mask, white on black."""
    from PIL import Image

    from multimodal_kit import media

    if box.image not in (None, image.key):
        raise ToolError(f"The mask's box is in {box.image}. Give a box in {image.key}.")
    area = Image.new("L", (image.width, image.height))
    area.paste(255, box.bounds)
    return media.encode_image(area)


def _billed(generator: ImageGenerator, error: BaseException) -> Usage | None:
    if isinstance(error, asyncio.CancelledError | TimeoutError):
        estimate = getattr(generator, "unfinished_usage", None)
        return estimate() if estimate else Usage(estimated_calls=1)
    return error.usage if isinstance(error, MultimodalKitError) else None


def _prepared(
    generator: ImageGenerator, images: list[Attachment], mask: bytes | None, marks: MaskMarks | None
) -> tuple[list[Attachment], Attachment | None]:
    """What the protocol promises a generator. The library's own fit pictures for themselves."""
    from multimodal_kit.adapters.images import base
    from multimodal_kit.adapters.images.base import HostedImageGenerator

    area = base.changed_area(mask, marks) if mask else None
    if isinstance(generator, HostedImageGenerator):
        return images, base.png(area) if area else None
    limits = getattr(generator, "input_limits", base.InputLimits(transparency=True))
    images, area = base.fit_inputs(images, area, limits)
    return images, base.png(base.with_hole(area)) if area else None
