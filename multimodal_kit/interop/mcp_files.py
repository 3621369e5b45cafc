"""Which parameters of an MCP tool take files, and in what form.

MCP has no type for a file, so servers take base64, URLs or paths in string parameters. The form is
guessed from a parameter's schema, name and description, unless the application states it, and the
model is shown a schema that asks for an asset key instead. Parameters are matched by name, at any
depth.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from copy import deepcopy
from typing import Any, Literal

JsonSchema = dict[str, Any]
FileForm = Literal["base64", "data_url", "url", "path", "output_path", "text"]
PREVIEW = "multimodal-kit/preview"
"""In `_meta`, it marks a block that only stands in for a linked resource."""
_FILE = r"(image|img|photo|picture|mask|audio|video|media|pdf|doc|document|file|attachment)s?"
_PATH = r"(paths?|filepaths?|filenames?|files?|file names?)"
_NOTES: dict[FileForm, str] = {
    "base64": "Give an asset key; its bytes are sent.",
    "data_url": "Give an asset key; its bytes are sent.",
    "url": "An asset key may stand for a URL.",
    "path": "Give an asset key, not a path.",
    "output_path": "Give a bare file name; the file comes back as an asset.",
}


def with_keys(
    schema: Mapping[str, Any], chosen: Mapping[str, FileForm], *, local: bool
) -> tuple[JsonSchema, dict[str, FileForm]]:
    """The schema to show the model, and the form of each parameter that takes a file.

    `chosen` holds the forms that the application stated. A path is guessed only for a `local`
    server, since a remote one cannot read this machine's files.
    """
    shown, forms = deepcopy(dict(schema)), dict[str, FileForm]()
    for name, field, string in list(string_fields(shown)):
        form = chosen.get(name) or _guess_form(name, {**field, **string})
        if form == "text" or (form.endswith("path") and not local and name not in chosen):
            continue
        forms[name] = form
        for keyword in ("format", "pattern", "minLength", "contentEncoding", "contentMediaType"):
            string.pop(keyword, None)
        field["description"] = f"{field.get('description', '')} {_NOTES[form]}".strip()
    return shown, forms


def _guess_form(name: str, field: JsonSchema) -> FileForm:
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


def string_fields(schema: Any) -> Iterator[tuple[str, JsonSchema, JsonSchema]]:
    """Each field that takes a string or a list of them: its name, its schema and the string's."""
    if isinstance(schema, dict):
        properties = schema.get("properties")
        for name, field in properties.items() if isinstance(properties, dict) else ():
            if string := _string_in(field):
                yield name, field, string
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        yield from string_fields(child)


async def replace_fields(
    value: Any, names: Collection[str], change: Callable[[str, Any], Awaitable[Any]], name: str = ""
) -> Any:
    """A copy of the arguments, with each value of a field in `names` replaced by what `change` gives."""
    if isinstance(value, Mapping):
        return {key: await replace_fields(item, names, change, key) for key, item in value.items()}
    if isinstance(value, list):
        return [await replace_fields(item, names, change, name) for item in value]
    return await change(name, value) if name in names and value is not None else value


def _string_in(field: Any) -> JsonSchema | None:
    if not isinstance(field, dict) or "enum" in field or "const" in field:
        return None
    kinds = field.get("type")
    if "string" in (kinds if isinstance(kinds, list) else [kinds]):
        return field
    choices = [field.get("items"), *field.get("anyOf", ()), *field.get("oneOf", ())]
    return next(filter(None, map(_string_in, choices)), None)
