"""The media window: which assets are worth their tokens now."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from multimodal_kit.assets import Asset
from multimodal_kit.context import labels
from multimodal_kit.context.entries import WindowEntry
from multimodal_kit.context.history import History, Slot
from multimodal_kit.context.policy import Target


@dataclass
class Selection:
    required: list[Slot] = field(default_factory=list)
    """This turn's and what is pinned, the most needed first."""
    optional: list[Slot] = field(default_factory=list)
    """Earlier media, the first to drop first."""
    reasons: dict[Slot, str] = field(default_factory=dict)
    """Why each other slot is only a label."""
    dropped: list[Slot] = field(default_factory=list)
    """What this request drops for good."""

    def leave_out(self, slot: Slot, reason: str) -> None:
        (self.optional if slot in self.optional else self.required).remove(slot)
        self.reasons[slot] = reason

    def drop(self, slots: Iterable[Slot], reason: str) -> None:
        for slot in list(slots):
            self.leave_out(slot, reason)
            self.dropped.append(slot)


class MediaWindow:
    """Sorts the slots of one request into required, optional and labelled."""

    def __init__(
        self,
        history: History,
        state: WindowEntry,
        slots: Sequence[Slot],
        assets: Mapping[str, Asset],
        target: Target,
    ) -> None:
        self._history, self._state, self._target = history, state, target
        self._slots, self._assets = slots, assets
        # Signed reasoning of this turn is void if what came before it changes.
        self.may_move = not target.capabilities.binds_reasoning or history.answered < history.turn
        self._placed = [slot for slot in slots if slot.key in assets and not slot.looked_at]
        self._latest = {slot.key: slot for slot in self._placed}
        self._successors = {
            old: slot
            for slot in self._placed
            for old in assets[slot.key].info.replaces
            if not target.keeps_all and (self.may_move or slot.row < history.turn)
        }

    def select(self) -> Selection:
        selection = Selection()
        for slot in self._slots:
            if reason := self._why_not(slot):
                selection.reasons[slot] = reason
            elif self._is_pinned(slot) or (self._is_current(slot) and not self._successor(slot)):
                selection.required.append(slot)
            else:
                selection.optional.append(slot)
        selection.required.sort(key=self._need)
        if len(selection.optional) > 1:
            selection.optional = self._in_drop_order(selection.optional)
        return selection

    def step(self, selection: Selection, tokens: Mapping[Slot, int]) -> None:
        """Over budget, drop well below it at once, so that the prefix then stands for a while."""
        budget, reason = self._target.media_budget, "over the media budget"
        if not self.may_move or sum(tokens[slot] for slot in selection.optional) <= budget:
            return
        selection.drop([slot for slot in selection.optional if tokens[slot] > budget], reason)
        total = sum(tokens[slot] for slot in selection.optional)
        goal = budget if total <= budget else budget * (1 - self._target.media_step)
        # The newest result and the upload behind it are worth keeping if they fit at all.
        while total > (goal if len(selection.optional) > 2 else budget):
            total -= tokens[selection.optional[0]]
            selection.drop(selection.optional[:1], reason)

    def _why_not(self, slot: Slot) -> str | None:
        part = slot.part
        if slot.key not in self._assets:
            return "deleted"
        if part.type == "file":
            return labels.TOOLS_ONLY
        if not slot.looked_at and self._latest[slot.key] is not slot:
            return labels.REPEATED
        if slot.row <= self._history.answered or not self._is_current(slot):
            return self._why_not_again(slot)
        return "sent as a label on request" if self._is_label_only(slot) else None

    def _why_not_again(self, slot: Slot) -> str | None:
        current = self._is_current(slot)
        if not current and slot.key in self._history.refused.get(self._target.model, ()):
            return "refused by the provider"
        if self._is_pinned(slot):
            return None
        if self._is_label_only(slot):
            return "sent as a label on request"
        if not current and (slot.looked_at or self._target.policy.media == "current_turn"):
            return "from an earlier turn"
        if slot.id in self._state.dropped:
            return "dropped from the window"
        successor = self._successor(slot)
        # Within a turn, an edit's source stays while there is room, for comparing with the result.
        if successor and not (current and slot.key in self._assets[successor.key].parents):
            return f"replaced by {successor.key}"
        return None

    def _is_label_only(self, slot: Slot) -> bool:
        own_speech = slot.role == "assistant" and slot.part.type == "audio"
        asked = slot.part.view is not None and slot.part.view.label_only
        return (own_speech or asked) and not self._is_pinned(slot)

    def _is_current(self, slot: Slot) -> bool:
        return slot.row >= self._history.turn

    def _is_pinned(self, slot: Slot) -> bool:
        return slot.key in self._history.pins and not slot.looked_at

    def _successor(self, slot: Slot) -> Slot | None:
        later = self._successors.get(slot.key)
        unseen = self._is_current(slot) and slot.row > self._history.answered
        return later if later and later.row > slot.row and not unseen else None

    def _need(self, slot: Slot) -> tuple[int, int]:
        if slot.row > self._history.answered and self._is_current(slot):
            return 0, slot.row
        return (1 if slot.role == "user" or self._is_pinned(slot) else 2), -slot.row

    def _in_drop_order(self, slots: list[Slot]) -> list[Slot]:
        """Unchosen variants, then the oldest, and last the uploads behind the current work."""
        infos = {slot.key: self._assets[slot.key].info for slot in self._placed}
        built_on = {parent for info in infos.values() for parent in info.parents}
        chosen = {(i.tool, i.parents) for i in infos.values() if i.tool and i.key in built_on}
        results = [key for key, info in infos.items() if info.tool]
        lineage = set(results[-1:])
        for key in reversed(infos):
            if key in lineage:
                lineage.update(infos[key].parents)

        def rank(slot: Slot) -> int:
            info = self._assets[slot.key].info
            if slot.key in lineage and not self._successor(slot):
                return 2 if info.tool else 3
            unchosen = (info.tool, info.parents) in chosen and slot.key not in built_on
            return 0 if unchosen or self._successor(slot) else 1

        return sorted(slots, key=rank)
