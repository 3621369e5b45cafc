"""The media window: which assets are worth their tokens now.

These rules decide, for each place where an asset appears, whether it is shown or is only a label.
This turn's media and what is pinned are required. Earlier media is optional, and stays until it is
replaced or the window is over its budget. The window then drops half at once and the step is
stored, so that requests keep a prefix that providers can cache. `fitting.py` applies hard limits
to the result, and `recall.py` brings back what a message needs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from multimodal_kit.assets import Asset
from multimodal_kit.context import labels
from multimodal_kit.context.entries import WindowEntry
from multimodal_kit.context.history import History
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rows import MediaRef

REPLACED_BY = "replaced by"
"""How the reason for a replaced asset starts."""
_MAX_IN_FOCUS = 2


class _Worth(IntEnum):
    """The lowest is dropped first."""

    SUPERSEDED = auto()
    """Replaced by an edit, or a variant that was not chosen."""
    ORDINARY = auto()
    CURRENT_RESULT = auto()
    SOURCE_OR_NAMED = auto()
    """An upload that the current work descends from, or what was last named or viewed."""


@dataclass
class Selection:
    """Every `MediaRef` of one request is `required`, `recalled`, `optional` or in `reasons`."""

    required: list[MediaRef] = field(default_factory=list)
    """This turn's and what is pinned, the most needed first."""
    recalled: list[MediaRef] = field(default_factory=list)
    """What recall brings back, the best first."""
    optional: list[MediaRef] = field(default_factory=list)
    """Earlier media, in the order in which it would be dropped."""
    reasons: dict[MediaRef, str] = field(default_factory=dict)
    """Why each other one is only a label."""
    dropped: list[MediaRef] = field(default_factory=list)
    """What this request drops for good."""
    repeats: dict[str, list[MediaRef]] = field(default_factory=dict)
    """By key, later mentions that would show an asset if it were not in the window already."""

    @property
    def shown(self) -> list[MediaRef]:
        return [*self.required, *self.recalled, *self.optional]

    def leave_out(self, ref: MediaRef, reason: str) -> None:
        next(refs for refs in (self.optional, self.recalled, self.required) if ref in refs).remove(
            ref
        )
        self.reasons[ref] = reason

    def drop(self, refs: Iterable[MediaRef], reason: str) -> None:
        for ref in list(refs):
            self.leave_out(ref, reason)
            self.dropped += [ref, *self.repeats.pop(ref.key, ())]


class WindowSelector:
    """Sorts the media of one request into required, optional and labelled."""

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
        self._placed = [r for r in refs if r.key in assets and not (r.looked_at or r.recalled)]
        self._latest = {ref.key: ref for ref in self._placed}
        self._successors = {} if target.keeps_all else self._find_successors()

    def select(self) -> Selection:
        selection, shown = Selection(), set[str]()
        for ref in self._refs:
            if reason := self._why_not(ref):
                selection.reasons[ref] = reason
            elif ref.key in shown and (
                ref.recalled or (ref.looked_at and not self._is_current(ref))
            ):
                selection.reasons[ref] = "from an earlier turn"
                selection.repeats.setdefault(ref.key, []).append(ref)
            else:
                is_required = self._is_pinned(ref) or (
                    self._is_current(ref) and not self.successor(ref)
                )
                (selection.required if is_required else selection.optional).append(ref)
                if ref.is_whole:
                    shown.add(ref.key)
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
        """The reason for which it is only a label, if there is one."""
        if ref.key not in self._assets:
            return "deleted"
        if ref.part.type == "file":
            return labels.TOOLS_ONLY
        latest = self._latest.get(ref.key)
        is_mention = ref.looked_at or ref.recalled
        if latest and (latest.row > ref.row if is_mention else latest is not ref):
            return labels.REPEATED
        if ref.row <= self._history.last_answer_index or not self._is_current(ref):
            return self._why_not_again(ref)
        return "sent as a label on request" if self._is_label_only(ref) else None

    def _why_not_again(self, ref: MediaRef) -> str | None:
        """Why media that the model has been offered before is now only a label, if it is."""
        current = self._is_current(ref)
        if not current and ref.key in self._history.refused.get(self._target.model, ()):
            return labels.REFUSED
        if self._is_pinned(ref):
            return None
        if self._is_label_only(ref):
            return "sent as a label on request"
        if not current and (
            (ref.looked_at and not ref.is_whole) or self._target.policy.media == "current_turn"
        ):
            return "from an earlier turn"
        if ref.id in self._state.dropped:
            return "dropped from the window"
        successor = self.successor(ref)
        # Within a turn, an edit's source stays while there is room, for comparing with the result.
        if successor and not (current and ref.key in self._assets[successor.key].parents):
            return f"{REPLACED_BY} {successor.key}"
        return None

    def _is_label_only(self, ref: MediaRef) -> bool:
        return ref.is_label_only and not self._is_pinned(ref)

    def _is_current(self, ref: MediaRef) -> bool:
        return ref.row >= self._history.turn_start

    def _is_pinned(self, ref: MediaRef) -> bool:
        return ref.key in self._history.pins and not (ref.looked_at or ref.recalled)

    def successor(self, ref: MediaRef) -> MediaRef | None:
        """What has replaced it since. Nothing replaces what the model has not seen yet."""
        later = self._successors.get(ref.key)
        # An old version that was recalled lasts until the next step of its line, however far on.
        while ref.recalled and later and later.row <= ref.row:
            step = self._successors.get(later.key)
            later = step if step and step.row > later.row else None
        unseen = self._is_current(ref) and ref.row > self._history.last_answer_index
        return later if later and later.row > ref.row and not unseen else None

    def _need(self, ref: MediaRef) -> tuple[int, int]:
        """A sort key: what the model has not seen, then uploads and pins, then the newest."""
        if ref.row > self._history.last_answer_index and self._is_current(ref):
            return 0, ref.row
        return (1 if ref.role == "user" or self._is_pinned(ref) else 2), -ref.row

    def _find_successors(self) -> dict[str, MediaRef]:
        """By key, the latest result that took its place, or took up the work that it was part of."""
        successors: dict[str, MediaRef] = {}
        edits: dict[str, list[MediaRef]] = {}
        for ref in self._placed:
            info = self._assets[ref.key].info
            if not info.tool or not (self.may_move or ref.row < self._history.turn_start):
                continue
            if info.parents:
                source = next(
                    (key for key in info.replaces if key in info.parents), info.parents[0]
                )
                if source in edits:
                    successors |= dict.fromkeys(self._abandoned(source, ref, edits), ref)
                edits.setdefault(source, []).append(ref)
            for key in info.replaces:
                successors[key] = ref
        for ref in self._placed:  # an upload may say what it replaces, too
            info = self._assets[ref.key].info
            if info.replaces and not info.tool:
                successors |= dict.fromkeys(info.replaces, ref)
        return successors

    def _abandoned(
        self, source: str, edit: MediaRef, edits: Mapping[str, Sequence[MediaRef]]
    ) -> list[str]:
        """The results that earlier turns made from `source`, now that it is edited anew."""
        turn = self._history.rows[edit.row].turn
        line = [ref.key for ref in edits[source] if ref.row < turn]
        siblings = len(line)
        for key in line:
            line += [ref.key for ref in edits.get(key, ()) if ref.key not in line]
        # Several results of one upload, or of what is only drawn on, are variants to compare.
        goes_back = source in self._assets[edit.key].info.replaces or len(line) > siblings
        return line if goes_back else []

    def _in_drop_order(self, refs: list[MediaRef]) -> list[MediaRef]:
        """Unchosen variants, then what was used longest ago, and last the current work."""
        infos = {ref.key: self._assets[ref.key].info for ref in self._placed}
        built_on = {parent for info in infos.values() for parent in info.parents}
        chosen = {(i.tool, i.parents) for i in infos.values() if i.tool and i.key in built_on}
        results = [key for key, info in infos.items() if info.tool]
        lineage = set(results[-1:])
        for key in reversed(infos):
            if key in lineage:
                lineage.update(infos[key].parents)
        asked_for = self._asked_for()
        in_focus = list(asked_for)[-_MAX_IN_FOCUS:]

        def rank(ref: MediaRef) -> tuple[_Worth, int]:
            info, last_use = self._assets[ref.key].info, max(ref.row, asked_for.get(ref.key, -1))
            if self.successor(ref):
                return _Worth.SUPERSEDED, last_use
            if ref.key in in_focus or (ref.key in lineage and not info.tool):
                return _Worth.SOURCE_OR_NAMED, last_use
            if ref.key in lineage:
                return _Worth.CURRENT_RESULT, last_use
            is_variant = (info.tool, info.parents) in chosen and ref.key not in built_on
            is_passed_over = is_variant and ref.key not in asked_for
            return _Worth.SUPERSEDED if is_passed_over else _Worth.ORDINARY, last_use

        return sorted(refs, key=rank)

    def _asked_for(self) -> dict[str, int]:
        """By key, the row at which the user last named it or the model viewed it, oldest first."""
        recalls = self._history.recalls
        named = [*recalls.earlier_named, *recalls.last_named, *recalls.refs]
        refs = [
            *(ref for ref in named if ref.recalled and ref.recalled.why == "named"),
            *(ref for ref in self._refs if ref.looked_at),
        ]
        rows = {ref.key: ref.row for ref in sorted(refs, key=lambda r: r.row) if ref.is_whole}
        return dict(sorted(rows.items(), key=lambda item: item[1]))
