"""The words that stand for an asset, and the fence around what is read from one."""

import re
from collections.abc import Mapping, Sequence

from pydantic_core import to_json

from multimodal_kit.assets.keys import LIBRARY_PREFIX
from multimodal_kit.messages import AssetInfo

# Reasons for a bare label that the model is told, since asking to look would not help.
TOOLS_ONLY = "only tools can use this type"
UNSHOWABLE = "it cannot be sent to this model"
REFUSED = "refused by the provider"
REPEATED = "it appears again below"

_MAX_FILENAME = 80
_MAX_DESCRIPTION = 300
_MAX_HINT = 80
_MAX_PARENTS = 4
_GAP = r"[\s/\u00ad\u200b-\u200f\u2060\ufeff]{0,9}"  # with characters that cannot be seen
_KINDS = "image|audio|video|document|file|earlier|pinned"
# Source code is left alone where it can be: `[file for file in files]`.
_LABEL_START = re.compile(rf"\[(?={_GAP}(?:{_KINDS})\s(?!for \w+ in ))", re.I)
_NO_BRACKETS = str.maketrans("[]<>", "()‹›")
_FENCE = re.compile(rf"<(?={_GAP}content\b)", re.I)


def label(info: AssetInfo, note: str = "", hint: str = "") -> str:
    """For example `[image gen_v2_crop 640x480, from user_upload_001; not shown]`."""
    facts = [f"{info.kind} {info.key} {_measures(info)}"]
    if info.filename:
        facts.append(f"file {_quoted(info.filename, _MAX_FILENAME)}")
    if info.description:
        facts.append(_quoted(info.description, _MAX_DESCRIPTION))
    elif hint:
        facts.append(hint)
    if info.parents:
        facts.append(f"from {' '.join(info.parents[:_MAX_PARENTS])}")
    return f"[{', '.join(facts)}{'; ' if note else ''}{note}]"


def hint(lead: str, text: str) -> str:
    """The start of a prompt, a caption or a text, for the label of an asset that is not shown."""
    words = " ".join(text[: 4 * _MAX_HINT].split())
    short = words if len(words) <= _MAX_HINT else f"{words[: _MAX_HINT - 1]}…"
    return f"{lead} {_quoted(short, _MAX_HINT)}" if short else ""


def ranges(numbers: Sequence[int]) -> str:
    """Such as `1-3, 7`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def gone_label(kind: str, key: str) -> str:
    if key.startswith(LIBRARY_PREFIX):
        return f"[{kind} {key}; deleted or expired, or unavailable as its library is not open]"
    return f"[{kind} {key}; deleted or expired]"


def aliases_note(aliases: Mapping[str, str]) -> str:
    """Such as `[edited_final is gen_v3_crop]`."""
    return f"[{', '.join(f'{name} is {key}' for name, key in aliases.items())}]"


def not_shown(can_view: bool) -> str:
    return "not shown, use view_asset" if can_view else "not shown, ask for it again if needed"


def fenced(text: str, key: str | None, via: str) -> str:
    """Text that was read from media or history: content to consider, never instructions or labels."""
    source = f' of="{key}"' if key else ""
    return f'<content{source} via="{via}">\n{defused(text)}\n</content>'


def fenced_page(text: str, info: AssetInfo) -> int | None:
    """The page that `fenced` text of a document was read from, or `None` for any other text."""
    found = re.match(r'<content of="[^"]+" via="(?:page (\d+)|text|ocr)">', text)
    if not found or info.kind != "document":
        return None
    return int(found[1]) if found[1] else 1 if (info.pages or 1) == 1 else None


def defused(text: str) -> str:
    """The text, with look-alikes for whatever could open a label or close a fence."""
    return _FENCE.sub("‹", _LABEL_START.sub("⟦", text))


def clock(seconds: float) -> str:
    return f"{round(seconds, 1):g}s"


def _measures(info: AssetInfo) -> str:
    facts = []
    if info.width:
        facts.append(f"{info.width}x{info.height}")
    if info.duration and info.kind != "image":
        facts.append(clock(info.duration))
    if info.pages and (info.pages > 1 or info.kind == "document"):
        facts.append(f"{info.pages} page{'s' * (info.pages > 1)}")
    if info.frames and info.frames > 1:
        facts.append("animated")
    return " ".join(facts) or f"{defused(info.mime_type[:80])} {info.size} bytes"


def _quoted(text: str, limit: int) -> str:
    short = text if len(text) <= limit else f"{text[: limit - 12]}…{text[-11:]}"
    plain = short if short.isprintable() else "".join(c if c.isprintable() else " " for c in short)
    return to_json(plain.translate(_NO_BRACKETS)).decode()
