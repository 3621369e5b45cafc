"""Making the selected media fit the provider's hard limits and the token budget."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import ceil
from typing import Literal

from multimodal_kit._tasks import together
from multimodal_kit.assets import Asset
from multimodal_kit.context import forms, labels
from multimodal_kit.context.forms import Ask, Cost, Showing
from multimodal_kit.context.history import History, Slot
from multimodal_kit.context.policy import Target
from multimodal_kit.context.window import Selection
from multimodal_kit.errors import (
    AssetNotFoundError,
    ContextOverflowError,
    MediaError,
    MissingExtraError,
    ProviderError,
)
from multimodal_kit.messages import Degradation, View

_SCALES = (1, 0.7, 0.5, 0.35, 0.25)
_WHOLE = View()
_UNSHOWABLE = (MediaError, MissingExtraError, AssetNotFoundError, ProviderError)
_TOO_MANY = "max_images"
_FIELDS = {
    _TOO_MANY: 1,
    "the token budget": 0,
    "max_request_bytes": 2,
}  # of a Cost, in checking order


class Fitting:
    """Gives way in this order: earlier media, earlier looks, size, then this turn's media."""

    def __init__(
        self,
        history: History,
        selection: Selection,
        assets: Mapping[str, Asset],
        target: Target,
        tokens: int,
        inline_bytes: int,
    ) -> None:
        self._history, self._selection, self._assets = history, selection, assets
        self._target = target
        self._room = Cost(max(tokens, 0), target.capabilities.max_images, max(inline_bytes, 0))
        self._scale, self._max_side = 1.0, target.capabilities.max_image_side
        self._costs: dict[Slot, Cost] = {}
        self.showings: dict[Slot, Showing] = {}
        self.degradations: list[Degradation] = []

    async def earlier_tokens(self) -> dict[Slot, int]:
        await self._measure(self._selection.optional)
        return {slot: cost.tokens for slot, cost in self._costs.items()}

    async def fit(self) -> None:
        """Settle `showings` and `degradations`."""
        while True:
            await self._measure(self._chosen)
            if not self._limit_passed():
                await self._show([slot for slot in self._chosen if slot not in self.showings])
            if limit := self._limit_passed():
                self._give_way(limit)
            elif not self._meet_crowd_limit():
                break
        self.showings = {s: self.showings[s] for s in sorted(self._chosen, key=lambda s: s.id)}
        for slot, showing in self.showings.items():
            self.degradations += showing.degradations
            if self._scale < 1 and showing.shown_size and self._was_shrunk(slot):
                self._degrade("shrunk", slot, "It was shrunk so that the whole request fits.")

    @property
    def _chosen(self) -> list[Slot]:
        return [*self._selection.required, *self._selection.optional]

    def _ask(self, slot: Slot, scale: float | None = None) -> Ask:
        scale = scale or self._scale
        # One asset's share does not follow the room that is left, or its form would keep changing.
        tokens = int(self._target.budget / 2 * scale**2)
        asset, view = self._assets[slot.key], slot.part.view or _WHOLE
        return Ask(asset, view, self._target, tokens, scale, self._max_side, slot.spoken)

    def _was_shrunk(self, slot: Slot) -> bool:
        size = (self._assets[slot.key].info.width or 1, self._assets[slot.key].info.height or 1)
        return self._ask(slot).frame.fit(size) != self._ask(slot, 1).frame.fit(size)

    async def _measure(self, slots: Sequence[Slot]) -> None:
        new = [slot for slot in slots if slot not in self._costs]
        self._costs |= {slot: cost for slot in new if (cost := forms.known_cost(self._ask(slot)))}
        await self._show([slot for slot in new if slot not in self._costs])

    async def _show(self, slots: Sequence[Slot]) -> None:
        if len(slots) == 1:
            await self._show_one(slots[0])
        elif slots:
            await together(map(self._show_one, slots))

    async def _show_one(self, slot: Slot) -> None:
        try:
            self.showings[slot] = await forms.show(self._ask(slot))
            self._costs[slot] = self.showings[slot].cost
        except _UNSHOWABLE as error:
            if self._history.is_owed(slot):
                raise
            self._selection.leave_out(slot, labels.UNSHOWABLE)
            self._degrade("omitted", slot, str(error))

    def _total(self) -> Cost:
        return Cost(*map(sum, zip(*(self._costs[slot] for slot in self._chosen), strict=True)))

    def _limit_passed(self) -> str | None:
        total = self._total()
        return next((name for name, at in _FIELDS.items() if total[at] > self._room[at]), None)

    def _meet_crowd_limit(self) -> bool:
        """Lower the longest side if there are many images. True if that changed anything."""
        many, side = self._target.capabilities.many_images or (0, self._max_side)
        if self._total().images <= many or side >= self._max_side:
            return False
        self._max_side = side
        self._start_again()
        return True

    def _give_way(self, limit: str) -> None:
        selection, reason = self._selection, f"over {limit}"
        seen = [s for s in selection.required if s.looked_at and s.row < self._history.answered]
        spare = self._counted(selection.optional, limit) or self._counted(seen[::-1], limit)
        counted = self._counted(selection.required, limit)
        in_pieces = any(self._costs[slot].images > 1 for slot in counted)
        if spare:
            leaving = spare[: ceil(len(spare) * self._target.media_step)]
            selection.drop(leaving, reason)
        elif self._scale > _SCALES[-1] and (limit != _TOO_MANY or in_pieces):
            self._scale = _SCALES[_SCALES.index(self._scale) + 1]
            self._start_again()
            return
        elif len(counted) > 1 or not self._history.is_owed(counted[0]):
            leaving = self._surplus(counted, limit)
            for slot in leaving:
                selection.leave_out(slot, reason)
        else:
            raise ContextOverflowError(
                f"{counted[0].key} does not fit {limit} for {self._target.model}, even shrunk. "
                "Shorten the message, raise ContextPolicy.max_input_tokens or use a larger model."
            )
        for slot in leaving:
            self._degrade("omitted", slot, f"It was left out: the request was over {limit}.")

    def _counted(self, slots: Sequence[Slot], limit: str) -> list[Slot]:
        """Those whose leaving would help with this limit."""
        return [slot for slot in slots if self._costs[slot][_FIELDS[limit]]]

    def _surplus(self, slots: list[Slot], limit: str) -> list[Slot]:
        """The last of them, which are over the limit. The first goes only when it is alone."""
        at = _FIELDS[limit]
        totals = list(accumulate(self._costs[slot][at] for slot in slots))
        return slots[max(bisect(totals, self._room[at]), 1) :] or slots

    def _start_again(self) -> None:
        self._costs.clear()
        self.showings.clear()

    def _degrade(self, kind: Literal["shrunk", "omitted"], slot: Slot, reason: str) -> None:
        model = self._target.model
        self.degradations.append(Degradation(kind=kind, reason=reason, key=slot.key, model=model))
