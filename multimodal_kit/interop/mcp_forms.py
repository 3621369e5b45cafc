"""In which form an MCP tool wants a file. The protocol does not say, so its schema has to."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Literal

from multimodal_kit.interop.fields import Schema, string_fields

Form = Literal["base64", "data_url", "url", "path", "output_path", "text"]

_FILE = r"(image|img|photo|picture|mask|audio|video|media|pdf|doc|document|file|attachment)s?"
_PATH = r"(paths?|filepaths?|filenames?|files?|file names?)"
_NOTES: dict[Form, str] = {
    "base64": "Give an asset key; its bytes are sent.",
    "data_url": "Give an asset key; its bytes are sent.",
    "url": "An asset key may stand for a URL.",
    "path": "Give an asset key, not a path.",
    "output_path": "Give a bare file name; the file comes back as an asset.",
}


def with_keys(
    schema: Mapping[str, Any], chosen: Mapping[str, Form], *, local: bool
) -> tuple[Schema, dict[str, Form]]:
    """The schema to show the model, and the form of each field that takes a file.

    Paths are ours only for a `local` server; another's mean nothing on this machine.
    """
    shown, forms = deepcopy(dict(schema)), dict[str, Form]()
    for name, field, string in list(string_fields(shown)):
        form = chosen.get(name) or _guess(name, {**field, **string})
        if form == "text" or (form.endswith("path") and not local and name not in chosen):
            continue
        forms[name] = form
        for keyword in ("format", "pattern", "minLength", "contentEncoding", "contentMediaType"):
            string.pop(keyword, None)
        field["description"] = f"{field.get('description', '')} {_NOTES[form]}".strip()
    return shown, forms


def _guess(name: str, field: Schema) -> Form:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", name).lower()
    about, declared = str(field.get("description", "")).lower(), field.get("format")

    def named(pattern: str) -> bool:
        return re.search(rf"\b{pattern}$", words) is not None

    def described(pattern: str) -> bool:
        may_be_file = named(_FILE) or named("(data|content|bytes|source|input|output)")
        return may_be_file and re.search(rf"\b{pattern}\b", about) is not None

    if declared == "data-url" or named("data ur[il]s?") or re.search(r"\bdata:? ur[il]", about):
        return "data_url"
    if field.get("contentEncoding") == "base64" or declared in ("byte", "base64", "base64url"):
        return "base64"
    if re.search(r"\b(base64|b64)\b", words) or described("base-?64"):
        return "base64"
    is_path = declared in ("path", "file-path") or named("(paths?|filepaths?)") or described("path")
    if is_path or (named(rf"(input|output|{_FILE}) {_PATH}") and not named("file names?")):
        written = re.match(r"(out|output|dest|destination|save)\b", words)
        return "output_path" if written else "path"
    if declared in ("uri", "url") or named("(ur[il]s?)") or described("ur[il]"):
        return "url"
    if about or not named(_FILE):
        return "text"
    return "path" if named("files?") else "text" if named("doc(ument)?s?") else "base64"
