"""What all conversions share: what is asked for, how a result is built, and how it is cached.

A conversion takes one asset and one model, and gives the best form of the asset that the model can
take in the room that there is. Whatever it leaves out, it tells to both the model and the caller.
"""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Literal, NamedTuple

from multimodal_kit._value import Value
from multimodal_kit.assets import Asset, Derived
from multimodal_kit.assets.pages import READER_VERSION
from multimodal_kit.context.convert.drawing import MAX_TILES, ImageFrame, Layout, Region
from multimodal_kit.context.entries import Excerpt
from multimodal_kit.context.labels import defused, fenced
from multimodal_kit.context.policy import Target
from multimodal_kit.context.tokens import clip, text_tokens
from multimodal_kit.errors import UnsupportedMediaError
from multimodal_kit.limits import MB
from multimodal_kit.messages import IMAGE_TYPES, Attachment, Degradation, Size, View

_MIN_SIDE = 256
_MAX_UPLOAD = 256 * MB  # an attachment is held in memory


class Cost(NamedTuple):
    tokens: int = 0
    images: int = 0
    """Images and pages."""
    inline_bytes: int = 0


@dataclass(frozen=True)
class ConvertedMedia:
    form: Literal["original", "rendition", "text"]
    items: Sequence[str | Attachment]
    cost: Cost
    note: str = ""
    """What the label adds, such as the size shown."""
    renditions: tuple[str, ...] = ()
    shown_size: Size | None = None
    degradations: Sequence[Degradation] = ()
    shown_until: float | None = None
    """If only its start is shown: the last whole page, or second. Recall supplies the rest."""


@dataclass(frozen=True)
class ConversionRequest:
    """An asset, the piece of it that is wanted, and the room that there is for it."""

    asset: Asset
    view: View
    target: Target
    tokens: int
    scale: float = 1
    """Below 1 when the request as a whole must shrink."""
    max_side: int | None = None
    """A provider's limit for this request."""
    spoken: bool = False
    """The recording is the user speaking, so its transcript is their own words."""
    recalls: bool = False
    """Recall will add what matches, so one that is too long needs only its opening here."""
    excerpt: Excerpt | None = None
    """Show only these parts, which recall has chosen."""

    @property
    def frame(self) -> ImageFrame:
        capabilities = self.target.capabilities
        formula = capabilities.image_tokens
        wanted = self.view.max_side or self.target.policy.max_image_side
        if self.scale < 1:
            full = max(formula.fit((wanted, wanted * 3 // 4)))
            wanted = max(int(full * self.scale), min(full, _MIN_SIDE))
        return ImageFrame(formula, min(wanted, self.max_side or capabilities.max_image_side))

    @property
    def image_types(self) -> list[str]:
        return sorted(self.target.capabilities.input_types & IMAGE_TYPES)

    @property
    def sees(self) -> bool:
        return self.target.capabilities.vision and not self.view.as_text

    @property
    def wants_ocr(self) -> bool:
        helped = self.target.ocr is not None and not self.target.capabilities.reads_small_print
        return helped or not self.sees

    @property
    def inline_room(self) -> int:
        """The bytes of base64 that it may put in the request."""
        return int(self.target.capabilities.max_request_bytes * 0.8 * self.scale**2)

    @property
    def upload_room(self) -> int:
        """The bytes that it may have if it goes through the provider's Files API."""
        return min(self.target.capabilities.max_upload_bytes, _MAX_UPLOAD)

    @property
    def how_to_see_more(self) -> str:
        return ", use view_asset for more" if self.target.can_view else ""

    def lay_out(self, region: Region) -> Layout:
        allowed = min(MAX_TILES, self.target.capabilities.max_images)
        return self.frame.lay_out(region, max(1, int(allowed * self.scale)))

    def native_cost(self, mime_type: str, tokens: int, size: int) -> Cost | None:
        """The cost of sending a file as it is, or `None` if the model cannot take it so."""
        capabilities = self.target.capabilities
        if mime_type not in capabilities.input_types or self.view.as_text or tokens > self.tokens:
            return None
        if size <= self.upload_room:
            return Cost(tokens)  # if it is too big to go inline, the adapter uploads it
        return Cost(tokens, 0, base64_size(size)) if base64_size(size) <= self.inline_room else None

    def unsupported(self, remedy: str) -> UnsupportedMediaError:
        return UnsupportedMediaError(
            f"{self.target.model} cannot take {self.asset.key} ({self.asset.mime_type}). {remedy}"
        )

    def sendable(self, name: str, pieces: Sequence[Attachment]) -> list[Attachment]:
        """The pieces, each able to remember its copy in a Files API."""
        return [replace(p, uploads=self.asset.uploads(f"{name}#{n}")) for n, p in enumerate(pieces)]

    def cost_of(self, items: Sequence[str | Attachment]) -> Cost:
        """For text, images and sound."""
        capabilities, files = (
            self.target.capabilities,
            [x for x in items if isinstance(x, Attachment)],
        )
        images = [(file.width, file.height) for file in files if file.width and file.height]
        tokens = sum(text_tokens(item) for item in items if isinstance(item, str))
        tokens += sum(map(capabilities.image_tokens.count, images))
        tokens += ceil(
            sum(file.duration or 0 for file in files) * capabilities.audio_tokens_per_second
        )
        return Cost(tokens, len(images), sum(base64_size(len(file.data)) for file in files))


def base64_size(size: int) -> int:
    return (size + 2) // 3 * 4


OPENING_TOKENS = 1000  # of a text that is too long, the most that stands in its place
_FENCE_TOKENS = 40
StepDown = Literal["converted", "text", "shrunk", "omitted"]


@dataclass
class ConversionBuilder:
    """A conversion's result while it is being put together."""

    request: ConversionRequest
    items: list[str | Attachment] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    notes: list[str] = field(default_factory=list)
    degradations: list[Degradation] = field(default_factory=list)
    shown_until: float | None = None

    @property
    def tokens_left(self) -> int:
        return self.request.tokens - self.cost.tokens

    def fits(self, cost: Cost) -> bool:
        capabilities = self.request.target.capabilities
        images = self.cost.images + cost.images <= max(
            capabilities.max_images * self.request.scale, 1
        )
        inline = self.cost.inline_bytes + cost.inline_bytes <= self.request.inline_room
        return cost.tokens <= self.tokens_left and (images or not cost.images) and inline

    def add(self, *items: str | Attachment, cost: Cost | None = None) -> None:
        self.items += items
        self.cost = Cost(
            *map(sum, zip(self.cost, cost or self.request.cost_of(items), strict=True))
        )

    def add_text(
        self, text: str, via: str | None, doubts: Sequence[str] = (), tokens: int | None = None
    ) -> None:
        """Add text that was read from the asset, cut short if it must be. Only the user's own words,
        with no `via`, go without a fence."""
        fitting = clip(text, (tokens or self.tokens_left) - _FENCE_TOKENS)
        if fitting:
            self.add(fenced(fitting, self.request.asset.key, via) if via else defused(fitting))
        if len(fitting) < len(text):
            reason = f"Only the first {len(fitting):,} of {len(text):,} characters fit."
            self.step_down("omitted", reason, note=f"cut short{self.request.how_to_see_more}")
        self.doubt(doubts)

    def doubt(self, doubts: Sequence[str]) -> None:
        for doubt in doubts:
            self.step_down("text", doubt)

    def step_down(self, kind: StepDown, reason: str, *, note: str = "") -> None:
        """Tell the caller, and with `note` the model too."""
        key, model = self.request.asset.key, self.request.target.model
        self.degradations.append(Degradation(kind=kind, reason=reason, key=key, model=model))
        if note and note not in self.notes:
            self.notes.append(note)


class Manifest(Value):
    """The text of a cached conversion. Each `None` among the items stands for its next piece."""

    items: tuple[str | None, ...]
    cost: Cost
    note: str
    degradations: tuple[Degradation, ...]
    shown_until: float | None = None


def sent_items(name: str, kept: Derived) -> list[str | None]:
    """A rendition's text and files in the order sent. Each `None` stands for its next piece."""
    if name.startswith("showing/"):
        return list(Manifest.model_validate_json(kept.text).items)
    return [*[None] * len(kept.pieces), kept.text]


async def cached(
    request: ConversionRequest, build: Callable[[ConversionBuilder], Awaitable[None]]
) -> ConvertedMedia:
    """Build a conversion once and keep it whole, so that a trace can name just what was sent."""
    target, policy = request.target, request.target.policy
    capabilities = {
        **vars(target.capabilities),
        "input_types": sorted(target.capabilities.input_types),
        "output_modalities": None,
    }
    recipe = (
        (request.asset.key, request.view, request.excerpt, request.recalls, request.spoken),
        (request.tokens, request.scale, request.frame),
        (target.model, capabilities, target.can_view),
        (policy.max_frames, policy.frame_interval, READER_VERSION),
        [engine and engine.id for engine in (target.ocr, target.transcriber)],
    )
    name = f"showing/{hashlib.sha256(ascii(recipe).encode()).hexdigest()[:16]}"

    async def make() -> Derived:
        await build(builder := ConversionBuilder(request))
        manifest = Manifest(
            items=tuple(item if isinstance(item, str) else None for item in builder.items),
            cost=builder.cost,
            note=", ".join(builder.notes),
            degradations=tuple(dict.fromkeys(builder.degradations)),
            shown_until=builder.shown_until,
        )
        return Derived(
            [x for x in builder.items if isinstance(x, Attachment)], manifest.model_dump_json()
        )

    stored = await request.asset.derive(name, make)
    manifest, pieces = (
        Manifest.model_validate_json(stored.text),
        iter(request.sendable(name, stored.pieces)),
    )
    return ConvertedMedia(
        "rendition" if stored.pieces else "text",
        [next(pieces) if item is None else item for item in manifest.items],
        manifest.cost,
        manifest.note,
        (name,),
        degradations=manifest.degradations,
        shown_until=manifest.shown_until,
    )
