"""Making the window's choice fit the provider's hard limits and the token budget.

Each chosen asset is converted for the model, and the total is measured. While it is over a limit,
something gives way: what an earlier turn recalled, earlier media, earlier looks, what this turn
matched, the size of images, and last this turn's own media. Each step is a degradation.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from enum import Enum
from importlib.util import find_spec
from itertools import accumulate
from math import ceil, inf
from typing import Literal

from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit.assets import Asset
from multimodal_kit.context import convert, labels
from multimodal_kit.context.convert import ConversionRequest, ConvertedMedia, Cost
from multimodal_kit.context.history import History
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rows import MediaRef
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.context.window import Selection
from multimodal_kit.errors import (
    AssetNotFoundError,
    ContextOverflowError,
    MediaError,
    MissingExtraError,
    ProviderError,
    UnsupportedMediaError,
)
from multimodal_kit.messages import Degradation, View

_SCALES = (1, 0.7, 0.5, 0.35, 0.25)
_WHOLE = View()
_ZIP = "application/zip"
_UNSHOWABLE = (MediaError, MissingExtraError, AssetNotFoundError, ProviderError)
# Each extra, a module that it brings, and how the types begin that are plain files without it.
_EXTRAS = (
    ("raw", "rawpy", ("image/x-dcraw",)),
    (
        "office",
        "anydoc",
        tuple(f"application/{it}" for it in ("msword", "vnd.ms-", "vnd.oasis", "epub")),
    ),
)


class Limit(Enum):
    """In the order in which they are checked. Each value is how a message names the limit."""

    IMAGES = "max_images"
    TOKENS = "the token budget"
    BYTES = "max_request_bytes"

    def part_of(self, cost: Cost) -> int:
        if self is Limit.IMAGES:
            return cost.images
        return cost.tokens if self is Limit.TOKENS else cost.inline_bytes


class Fitting:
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
        self._omissions: list[Degradation] = []
        self._unreadable: set[str] = set()
        self.converted: dict[MediaRef, ConvertedMedia] = {}

    @property
    def degradations(self) -> list[Degradation]:
        found = list(self._omissions)
        for ref, converted in self.converted.items():
            found += converted.degradations
            if self._scale < 1 and converted.shown_size and self._was_shrunk(ref):
                reason = "It was shrunk so that the whole request fits."
                found.append(self._degradation("shrunk", ref, reason))
        return found

    @property
    def spare_tokens(self) -> int:
        """What is left beside this turn's own media, if earlier text and media were to give way."""
        return self._room.tokens - sum(self._costs[r].tokens for r in self._selection.required)

    @property
    def shown_until(self) -> dict[str, float]:
        """For each asset that is shown from its start: the last page or second, or infinity."""
        found: dict[str, float] = {}
        for ref, converted in self.converted.items():
            if ref.is_whole:
                until = inf if converted.shown_until is None else converted.shown_until
                found[ref.key] = max(until, found.get(ref.key, 0))
        return found

    async def earlier_tokens(self) -> dict[MediaRef, int]:
        await self._measure(self._selection.optional)
        return {ref: cost.tokens for ref, cost in self._costs.items()}

    async def fit(self) -> None:
        """Settle `converted`. It may be called again after adding to the selection."""
        selection = self._selection
        while True:
            await self._measure(selection.shown)
            if not self._limit_passed():
                await self._convert([ref for ref in selection.shown if ref not in self.converted])
            if limit := self._limit_passed():
                self._give_way(limit)
            elif not self._meet_crowd_limit():
                break
        self.converted = {r: self.converted[r] for r in sorted(selection.shown, key=lambda r: r.id)}

    def check_unreadable(self) -> None:
        """Report this turn's files of a type that nothing reads, or raise for one of the user's."""
        for ref, reason in self._selection.reasons.items():
            is_new = ref.row >= self._history.turn_start and not ref.looked_at
            if reason == labels.TOOLS_ONLY and is_new and not ref.is_label_only:
                mime_type = self._assets[ref.key].mime_type
                remedies = [
                    f"Install the '{extra}' extra and send it again"
                    for extra, module, types in _EXTRAS
                    if mime_type.startswith(types) and not find_spec(module)
                ]
                error = UnsupportedMediaError(
                    f"Nothing can read {ref.key} ({mime_type}). {(remedies or ['Convert it'])[0]}, "
                    "give the agent a tool with an Asset parameter, or attach it with "
                    "Media(..., label_only=True)."
                )
                self._cannot_show(ref, error)

    def _request(self, ref: MediaRef, scale: float | None = None) -> ConversionRequest:
        scale, target = scale or self._scale, self._target
        # One asset's share does not follow the room that is left, or its form would keep changing.
        share = target.budget / 2
        if ref.recalled:
            share = target.recall_budget if ref.is_whole else target.recall_share
        return ConversionRequest(
            self._assets[ref.key],
            ref.part.view or _WHOLE,
            target,
            int(share * scale**2),
            scale,
            self._max_side,
            spoken=ref.spoken,
            recalls=target.policy.recall and not (ref.looked_at or ref.recalled),
            excerpt=ref.recalled.excerpt if ref.recalled else None,
        )

    def _was_shrunk(self, ref: MediaRef) -> bool:
        size = (self._assets[ref.key].info.width or 1, self._assets[ref.key].info.height or 1)
        return self._request(ref).frame.fit(size) != self._request(ref, 1).frame.fit(size)

    async def _measure(self, refs: Sequence[MediaRef]) -> None:
        """Find each one's cost, without converting it where arithmetic will do."""
        new = [ref for ref in refs if ref not in self._costs]
        self._costs |= {r: cost for r in new if (cost := convert.known_cost(self._request(r)))}
        await self._convert([ref for ref in new if ref not in self._costs])

    async def _convert(self, refs: Sequence[MediaRef]) -> None:
        if len(refs) == 1:
            await self._convert_one(refs[0])
        elif refs:
            await gather_or_cancel(map(self._convert_one, refs))

    async def _convert_one(self, ref: MediaRef) -> None:
        try:
            self.converted[ref] = await convert.show(self._request(ref))
            self._costs[ref] = self.converted[ref].cost
        except _UNSHOWABLE as error:
            self._cannot_show(ref, error)
            self._selection.leave_out(ref, labels.UNSHOWABLE)

    def _cannot_show(self, ref: MediaRef, error: Exception) -> None:
        """No model may answer about an upload unread, unless a tool can read it instead.

        One member of an archive or a mail does not stop a question about the rest.
        """
        if self._history.is_current_upload(ref):
            self._unreadable.add(ref.key)
            containers = [it for it in self._assets.values() if ref.key in it.info.members]
            kinds = {ref.part.type, *(container.kind for container in containers)}
            has_tool = not kinds.isdisjoint(self._target.tools_take)
            if containers and not (has_tool or any(map(self._has_more_to_read, containers))):
                outermost = max(containers, key=lambda it: len(it.info.members))
                raise UnsupportedMediaError(
                    f"No file in the archive {outermost.key} can be read. {error}"
                ) from error
            if not (containers or (has_tool and isinstance(error, UnsupportedMediaError))):
                raise error
        self._omissions.append(self._degradation("omitted", ref, str(error)))

    def _has_more_to_read(self, container: Asset) -> bool:
        """A mail has its body, but an archive has only the files in it."""
        files = (self._assets.get(key) for key in container.info.members)
        return container.mime_type != _ZIP or any(
            file and file.mime_type != _ZIP and file.key not in self._unreadable for file in files
        )

    def _total(self) -> Cost:
        costs = (self._costs[ref] for ref in self._selection.shown)
        total = Cost(*map(sum, zip(*costs, strict=True)))
        # The room allows for the labels in messages, and what is recalled adds labels of its own.
        added = sum(map(self._label_tokens, self._selection.recalled))
        return total._replace(tokens=total.tokens + added)

    def _label_tokens(self, ref: MediaRef) -> int:
        note = converted.note if (converted := self.converted.get(ref)) else ""
        return text_tokens(labels.label(self._assets[ref.key].info, f"shown again, {note}"))

    def _limit_passed(self) -> Limit | None:
        total = self._total()
        return next((it for it in Limit if it.part_of(total) > it.part_of(self._room)), None)

    def _meet_crowd_limit(self) -> bool:
        """Lower the longest side if there are many images. True if that changed anything."""
        many, side = self._target.capabilities.many_images or (0, self._max_side)
        if self._total().images <= many or side >= self._max_side:
            return False
        self._max_side = side
        self._start_again()
        return True

    def _give_way(self, limit: Limit) -> None:
        selection, history, reason = self._selection, self._history, f"over {limit.value}"
        recalled = self._counted(selection.recalled, limit)
        stale = [ref for ref in recalled if ref.row < history.turn_start]
        seen = [r for r in selection.required if r.looked_at and r.row < history.last_answer_index]
        spare = self._counted(selection.optional, limit) or self._counted(seen[::-1], limit)
        matched = [r for r in recalled if r.is_whole and r.recalled and r.recalled.why != "named"]
        if limit is Limit.TOKENS and len(recalled) == 1 and not selection.required:
            matched = []  # it is all that the message has to go on, so it shrinks instead
        counted = [*self._counted(selection.required, limit), *recalled]
        in_pieces = any(self._costs[ref].images > 1 for ref in counted)
        if spare and not stale:
            leaving = spare[: ceil(len(spare) * self._target.media_step)]
            selection.drop(leaving, reason)
        else:
            if stale or matched:
                leaving = (stale or matched)[-1:]
            elif self._scale > _SCALES[-1] and (limit is not Limit.IMAGES or in_pieces):
                self._scale = _SCALES[_SCALES.index(self._scale) + 1]
                self._start_again()
                return
            elif len(counted) > 1 or not history.is_current_upload(counted[0]):
                leaving = self._surplus(counted, limit)
            else:
                raise ContextOverflowError(
                    f"{counted[0].key} does not fit {limit.value} for {self._target.model}, even "
                    "shrunk. Shorten the message, raise ContextPolicy.max_input_tokens or use a "
                    "larger model."
                )
            for ref in leaving:
                selection.leave_out(ref, reason)
        why = f"It was left out: the request was over {limit.value}."
        self._omissions += [self._degradation("omitted", ref, why) for ref in leaving]

    def _counted(self, refs: Sequence[MediaRef], limit: Limit) -> list[MediaRef]:
        """Those whose leaving would help with this limit."""
        return [ref for ref in refs if limit.part_of(self._costs[ref])]

    def _surplus(self, refs: list[MediaRef], limit: Limit) -> list[MediaRef]:
        """The last of them, which are over the limit. The first goes only when it is alone."""
        totals = list(accumulate(limit.part_of(self._costs[ref]) for ref in refs))
        return refs[max(bisect(totals, limit.part_of(self._room)), 1) :] or refs

    def _start_again(self) -> None:
        self._costs.clear()
        self.converted.clear()

    def _degradation(
        self, kind: Literal["shrunk", "omitted"], ref: MediaRef, reason: str
    ) -> Degradation:
        return Degradation(kind=kind, reason=reason, key=ref.key, model=self._target.model)
