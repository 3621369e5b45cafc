"""Showings that take work to make are kept whole, so that a trace can name exactly what was sent."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from multimodal_kit._value import Value
from multimodal_kit.assets import Derived
from multimodal_kit.context.forms.showing import Ask, Cost, Showing
from multimodal_kit.context.labels import defused, fenced
from multimodal_kit.context.tokens import clip
from multimodal_kit.messages import Attachment, Degradation

_FENCE_TOKENS = 40
StepDown = Literal["converted", "text", "shrunk", "omitted"]


@dataclass
class Draft:
    """A showing that is being put together."""

    ask: Ask
    items: list[str | Attachment] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    notes: list[str] = field(default_factory=list)
    degradations: list[Degradation] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return self.ask.tokens - self.cost.tokens

    def fits(self, cost: Cost) -> bool:
        able = self.ask.target.capabilities
        images = self.cost.images + cost.images <= max(able.max_images * self.ask.scale, 1)
        inline = self.cost.inline_bytes + cost.inline_bytes <= self.ask.inline_room
        return cost.tokens <= self.tokens_left and (images or not cost.images) and inline

    def add(self, *items: str | Attachment, cost: Cost | None = None) -> None:
        self.items += items
        self.cost = Cost(*map(sum, zip(self.cost, cost or self.ask.cost_of(items), strict=True)))

    def add_text(
        self, text: str, via: str | None, doubts: Sequence[str] = (), tokens: int | None = None
    ) -> None:
        """Add text that was read from the asset, cut short if it must be. Only the user's own words,
        with no `via`, go without a fence."""
        fitting = clip(text, (tokens or self.tokens_left) - _FENCE_TOKENS)
        if fitting:
            self.add(fenced(fitting, self.ask.asset.key, via) if via else defused(fitting))
        if len(fitting) < len(text):
            reason = f"Only the first {len(fitting):,} of {len(text):,} characters fit."
            self.step_down("omitted", reason, note=f"cut short{self.ask.how_to_see_more}")
        self.doubt(doubts)

    def doubt(self, doubts: Sequence[str]) -> None:
        for doubt in doubts:
            self.step_down("text", doubt)

    def step_down(self, kind: StepDown, reason: str, *, note: str = "") -> None:
        """Tell the caller, and with `note` the model too."""
        key, model = self.ask.asset.key, self.ask.target.model
        self.degradations.append(Degradation(kind=kind, reason=reason, key=key, model=model))
        if note and note not in self.notes:
            self.notes.append(note)


class Manifest(Value):
    """The text of a kept showing. Each `None` among the items stands for its next piece."""

    items: tuple[str | None, ...]
    cost: Cost
    note: str
    degradations: tuple[Degradation, ...]


async def kept(ask: Ask, build: Callable[[Draft], Awaitable[None]]) -> Showing:
    target, able, policy = ask.target, ask.target.capabilities, ask.target.policy
    recipe = (
        (ask.asset.key, ask.view, ask.tokens, ask.scale, ask.frame, ask.spoken, target.can_view),
        (
            target.model,
            {**vars(able), "input_types": sorted(able.input_types), "output_modalities": None},
        ),
        (
            policy.max_frames,
            policy.frame_interval,
            [e and e.id for e in (target.ocr, target.transcriber)],
        ),
    )
    name = f"showing/{hashlib.sha256(ascii(recipe).encode()).hexdigest()[:16]}"

    async def make() -> Derived:
        await build(draft := Draft(ask))
        manifest = Manifest(
            items=tuple(item if isinstance(item, str) else None for item in draft.items),
            cost=draft.cost,
            note=", ".join(draft.notes),
            degradations=tuple(dict.fromkeys(draft.degradations)),
        )
        return Derived(
            [x for x in draft.items if isinstance(x, Attachment)], manifest.model_dump_json()
        )

    stored = await ask.asset.derive(name, make)
    manifest, pieces = (
        Manifest.model_validate_json(stored.text),
        iter(ask.sendable(name, stored.pieces)),
    )
    return Showing(
        "rendition" if stored.pieces else "text",
        [next(pieces) if item is None else item for item in manifest.items],
        manifest.cost,
        manifest.note,
        (name,),
        degradations=manifest.degradations,
    )
