"""The media window: which assets are worth their tokens now."""

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil
from typing import Literal

from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit.assets import Asset
from multimodal_kit.context import convert, labels
from multimodal_kit.context.convert import ConversionRequest, ConvertedMedia, Cost
from multimodal_kit.context.entries import WindowEntry
from multimodal_kit.context.history import History, MediaRef
from multimodal_kit.context.policy import Target
from multimodal_kit.errors import (
    AssetNotFoundError,
    ContextOverflowError,
    MediaError,
    MissingExtraError,
    ProviderError,
)
from multimodal_kit.messages import Degradation, View


@dataclass
class Selection:
    required: list[MediaRef] = field(default_factory=list)
    """This turn's and what is pinned, the most needed first."""
    optional: list[MediaRef] = field(default_factory=list)
    """Earlier media, the first to drop first."""
    reasons: dict[MediaRef, str] = field(default_factory=dict)
    """Why each other slot is only a label."""
    dropped: list[MediaRef] = field(default_factory=list)
    """What this request drops for good."""

    def leave_out(self, ref: MediaRef, reason: str) -> None:
        (self.optional if ref in self.optional else self.required).remove(ref)
        self.reasons[ref] = reason

    def drop(self, refs: Iterable[MediaRef], reason: str) -> None:
        for ref in list(refs):
            self.leave_out(ref, reason)
            self.dropped.append(ref)


class MediaWindow:
    """Sorts the slots of one request into required, optional and labelled."""

    def __init__(
        self,
        history: History,
        state: WindowEntry,
        refs: Sequence[MediaRef],
        assets: Mapping[str, Asset],
        target: Target,
    ) -> None:
        self._history, self._state, self._target = history, state, target
        self._refs, self._assets = refs, assets
        # Signed reasoning of this turn is void if what came before it changes.
        self.may_move = (
            not target.capabilities.binds_reasoning
            or history.last_answer_index < history.turn_start
        )
        self._placed = [ref for ref in refs if ref.key in assets and not ref.looked_at]
        self._latest = {ref.key: ref for ref in self._placed}
        self._successors = {
            old: ref
            for ref in self._placed
            for old in assets[ref.key].info.replaces
            if not target.keeps_all and (self.may_move or ref.row < history.turn_start)
        }

    def select(self) -> Selection:
        selection = Selection()
        for ref in self._refs:
            if reason := self._why_not(ref):
                selection.reasons[ref] = reason
            elif self._is_pinned(ref) or (self._is_current(ref) and not self._successor(ref)):
                selection.required.append(ref)
            else:
                selection.optional.append(ref)
        selection.required.sort(key=self._need)
        if len(selection.optional) > 1:
            selection.optional = self._in_drop_order(selection.optional)
        return selection

    def step(self, selection: Selection, tokens: Mapping[MediaRef, int]) -> None:
        """Over budget, drop well below it at once, so that the prefix then stands for a while."""
        budget, reason = self._target.media_budget, "over the media budget"
        if not self.may_move or sum(tokens[ref] for ref in selection.optional) <= budget:
            return
        selection.drop([ref for ref in selection.optional if tokens[ref] > budget], reason)
        total = sum(tokens[ref] for ref in selection.optional)
        goal = budget if total <= budget else budget * (1 - self._target.media_step)
        # The newest result and the upload behind it are worth keeping if they fit at all.
        while total > (goal if len(selection.optional) > 2 else budget):
            total -= tokens[selection.optional[0]]
            selection.drop(selection.optional[:1], reason)

    def _why_not(self, ref: MediaRef) -> str | None:
        part = ref.part
        if ref.key not in self._assets:
            return "deleted"
        if part.type == "file":
            return labels.TOOLS_ONLY
        if not ref.looked_at and self._latest[ref.key] is not ref:
            return labels.REPEATED
        if ref.row <= self._history.last_answer_index or not self._is_current(ref):
            return self._why_not_again(ref)
        return "sent as a label on request" if self._is_label_only(ref) else None

    def _why_not_again(self, ref: MediaRef) -> str | None:
        current = self._is_current(ref)
        if not current and ref.key in self._history.refused.get(self._target.model, ()):
            return "refused by the provider"
        if self._is_pinned(ref):
            return None
        if self._is_label_only(ref):
            return "sent as a label on request"
        if not current and (ref.looked_at or self._target.policy.media == "current_turn"):
            return "from an earlier turn"
        if ref.id in self._state.dropped:
            return "dropped from the window"
        successor = self._successor(ref)
        # Within a turn, an edit's source stays while there is room, for comparing with the result.
        if successor and not (current and ref.key in self._assets[successor.key].parents):
            return f"replaced by {successor.key}"
        return None

    def _is_label_only(self, ref: MediaRef) -> bool:
        own_speech = ref.role == "assistant" and ref.part.type == "audio"
        asked = ref.part.view is not None and ref.part.view.label_only
        return (own_speech or asked) and not self._is_pinned(ref)

    def _is_current(self, ref: MediaRef) -> bool:
        return ref.row >= self._history.turn_start

    def _is_pinned(self, ref: MediaRef) -> bool:
        return ref.key in self._history.pins and not ref.looked_at

    def _successor(self, ref: MediaRef) -> MediaRef | None:
        later = self._successors.get(ref.key)
        unseen = self._is_current(ref) and ref.row > self._history.last_answer_index
        return later if later and later.row > ref.row and not unseen else None

    def _need(self, ref: MediaRef) -> tuple[int, int]:
        if ref.row > self._history.last_answer_index and self._is_current(ref):
            return 0, ref.row
        return (1 if ref.role == "user" or self._is_pinned(ref) else 2), -ref.row

    def _in_drop_order(self, refs: list[MediaRef]) -> list[MediaRef]:
        """Unchosen variants, then the oldest, and last the uploads behind the current work."""
        infos = {ref.key: self._assets[ref.key].info for ref in self._placed}
        built_on = {parent for info in infos.values() for parent in info.parents}
        chosen = {(i.tool, i.parents) for i in infos.values() if i.tool and i.key in built_on}
        results = [key for key, info in infos.items() if info.tool]
        lineage = set(results[-1:])
        for key in reversed(infos):
            if key in lineage:
                lineage.update(infos[key].parents)

        def rank(ref: MediaRef) -> int:
            info = self._assets[ref.key].info
            if ref.key in lineage and not self._successor(ref):
                return 2 if info.tool else 3
            unchosen = (info.tool, info.parents) in chosen and ref.key not in built_on
            return 0 if unchosen or self._successor(ref) else 1

        return sorted(refs, key=rank)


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
        self._costs: dict[MediaRef, Cost] = {}
        self.converted: dict[MediaRef, ConvertedMedia] = {}
        self.degradations: list[Degradation] = []

    async def earlier_tokens(self) -> dict[MediaRef, int]:
        await self._measure(self._selection.optional)
        return {ref: cost.tokens for ref, cost in self._costs.items()}

    async def fit(self) -> None:
        """Settle `converted` and `degradations`."""
        while True:
            await self._measure(self._chosen)
            if not self._limit_passed():
                await self._show([ref for ref in self._chosen if ref not in self.converted])
            if limit := self._limit_passed():
                self._give_way(limit)
            elif not self._meet_crowd_limit():
                break
        self.converted = {s: self.converted[s] for s in sorted(self._chosen, key=lambda s: s.id)}
        for ref, showing in self.converted.items():
            self.degradations += showing.degradations
            if self._scale < 1 and showing.shown_size and self._was_shrunk(ref):
                self._degrade("shrunk", ref, "It was shrunk so that the whole request fits.")

    @property
    def _chosen(self) -> list[MediaRef]:
        return [*self._selection.required, *self._selection.optional]

    def _request(self, ref: MediaRef, scale: float | None = None) -> ConversionRequest:
        scale = scale or self._scale
        # One asset's share does not follow the room that is left, or its form would keep changing.
        tokens = int(self._target.budget / 2 * scale**2)
        asset, view = self._assets[ref.key], ref.part.view or _WHOLE
        return ConversionRequest(
            asset, view, self._target, tokens, scale, self._max_side, ref.spoken
        )

    def _was_shrunk(self, ref: MediaRef) -> bool:
        size = (self._assets[ref.key].info.width or 1, self._assets[ref.key].info.height or 1)
        return self._request(ref).frame.fit(size) != self._request(ref, 1).frame.fit(size)

    async def _measure(self, refs: Sequence[MediaRef]) -> None:
        new = [ref for ref in refs if ref not in self._costs]
        self._costs |= {
            ref: cost for ref in new if (cost := convert.known_cost(self._request(ref)))
        }
        await self._show([ref for ref in new if ref not in self._costs])

    async def _show(self, refs: Sequence[MediaRef]) -> None:
        if len(refs) == 1:
            await self._show_one(refs[0])
        elif refs:
            await gather_or_cancel(map(self._show_one, refs))

    async def _show_one(self, ref: MediaRef) -> None:
        try:
            self.converted[ref] = await convert.show(self._request(ref))
            self._costs[ref] = self.converted[ref].cost
        except _UNSHOWABLE as error:
            if self._history.is_current_upload(ref):
                raise
            self._selection.leave_out(ref, labels.UNSHOWABLE)
            self._degrade("omitted", ref, str(error))

    def _total(self) -> Cost:
        return Cost(*map(sum, zip(*(self._costs[ref] for ref in self._chosen), strict=True)))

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
        seen = [
            s for s in selection.required if s.looked_at and s.row < self._history.last_answer_index
        ]
        spare = self._counted(selection.optional, limit) or self._counted(seen[::-1], limit)
        counted = self._counted(selection.required, limit)
        in_pieces = any(self._costs[ref].images > 1 for ref in counted)
        if spare:
            leaving = spare[: ceil(len(spare) * self._target.media_step)]
            selection.drop(leaving, reason)
        elif self._scale > _SCALES[-1] and (limit != _TOO_MANY or in_pieces):
            self._scale = _SCALES[_SCALES.index(self._scale) + 1]
            self._start_again()
            return
        elif len(counted) > 1 or not self._history.is_current_upload(counted[0]):
            leaving = self._surplus(counted, limit)
            for ref in leaving:
                selection.leave_out(ref, reason)
        else:
            raise ContextOverflowError(
                f"{counted[0].key} does not fit {limit} for {self._target.model}, even shrunk. "
                "Shorten the message, raise ContextPolicy.max_input_tokens or use a larger model."
            )
        for ref in leaving:
            self._degrade("omitted", ref, f"It was left out: the request was over {limit}.")

    def _counted(self, refs: Sequence[MediaRef], limit: str) -> list[MediaRef]:
        """Those whose leaving would help with this limit."""
        return [ref for ref in refs if self._costs[ref][_FIELDS[limit]]]

    def _surplus(self, refs: list[MediaRef], limit: str) -> list[MediaRef]:
        """The last of them, which are over the limit. The first goes only when it is alone."""
        at = _FIELDS[limit]
        totals = list(accumulate(self._costs[ref][at] for ref in refs))
        return refs[max(bisect(totals, self._room[at]), 1) :] or refs

    def _start_again(self) -> None:
        self._costs.clear()
        self.converted.clear()

    def _degrade(self, kind: Literal["shrunk", "omitted"], ref: MediaRef, reason: str) -> None:
        model = self._target.model
        self.degradations.append(Degradation(kind=kind, reason=reason, key=ref.key, model=model))
