"""Rewrites JSON Schemas into the forms that providers accept.

Schemas come from pydantic and from MCP servers, and each provider takes a different subset of the
standard. Whatever a rewrite takes out of a schema goes into a description, so the model still reads
it. Answers and arguments are validated against the original afterwards, so a looser schema cannot
let a wrong value through.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal

from pydantic_core import from_json, to_json

JsonSchema = dict[str, Any]
SchemaForm = Literal["portable", "inlined", "gemini", "plain", "words"]

_UNIONS = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_SCHEMA_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_SCHEMA_LISTS = ("items", "prefixItems", "additionalProperties", *_UNIONS)
_BASIC = ("type", "enum", "description", "required", "properties", "items", "anyOf")
_ANNOTATIONS = ("title", "discriminator", "$schema")
_MAX_INLINED_REFS = 200  # definitions that refer to each other can grow exponentially
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class _NotExpressibleError(Exception):
    """The schema cannot be written in the form that was asked for."""


def schema_note(schema: Mapping[str, Any]) -> str:
    """The words that ask for an answer in this schema, where the provider cannot enforce it."""
    return (
        "Give your final answer as one JSON object, with no other text, that follows this "
        f"JSON Schema:\n{_text(dict(schema))}"
    )


def rewritten(schema: Mapping[str, Any], form: SchemaForm) -> JsonSchema:
    """The schema of an object in another form. The result is cached, so do not change it.

    Every form is "portable": a plain object at the top, and `items` in each array. "inlined" also
    has no references, and "gemini" keeps to Gemini's keywords. The last two are for a provider that
    has refused the schema: "plain" has only the basic keywords, and "words" has only the top-level
    fields, with the whole schema as its description.
    """
    return _rewritten(to_json(dict(schema)), form)


@lru_cache(maxsize=512)
def _rewritten(text: bytes, form: SchemaForm) -> JsonSchema:
    schema = _each(_as_object(from_json(text)), _with_items)
    if form == "gemini":
        if not schema["properties"]:  # OpenAI insists on the keyword, but here it may mean "none"
            del schema["properties"]
        return _each(schema, lambda node: _with_bare_ref(_const_as_enum(node)))
    if form == "inlined":
        return _inlined(schema)
    if form == "plain":
        return _each(_inlined(schema), _basic)
    if form == "words":
        return _in_words(_inlined(schema), text.decode())
    return schema


def closed_schema(schema: Mapping[str, Any], *, all_required: bool) -> JsonSchema | None:
    """An output schema as OpenAI and Anthropic enforce it: closed objects, and bounds in words.

    Whatever follows the result has the original's shape. That cannot be promised for free-form
    objects, tuples and values of any type, which give `None`.
    """

    def close(node: JsonSchema) -> JsonSchema:
        if "prefixItems" in node or "allOf" in node or node.pop("additionalProperties", False):
            raise _NotExpressibleError
        inner = [*node.get("properties", {}).values(), node.get("items", {})]
        if not all(isinstance(child, dict) for child in inner):
            raise _NotExpressibleError
        node = _with_bare_ref(_keeping(node, "const", "$ref", *_DEFINITIONS))
        if node.get("type") == "object":
            if "properties" not in node:
                raise _NotExpressibleError
            node["additionalProperties"] = False
            if all_required:
                node["required"] = list(node["properties"])
        elif not node.keys() & {"type", "anyOf", "enum", "const", "$ref"}:
            raise _NotExpressibleError
        return node

    try:
        return _each(schema, close)
    except _NotExpressibleError:
        return None


def is_recursive(schema: Mapping[str, Any]) -> bool:
    bodies = {name: _text(body) for name, body in schema.get("$defs", {}).items()}
    while leaves := [
        name for name, body in bodies.items() if not any(f'/{n}"' in body for n in bodies)
    ]:
        bodies = {name: body for name, body in bodies.items() if name not in leaves}
    return bool(bodies) or '"$ref":"#"' in _text(dict(schema))


def count_unions_and_optionals(schema: Mapping[str, Any]) -> tuple[int, int]:
    """The two measures by which Anthropic limits a schema. A definition counts at each use."""
    nodes: list[JsonSchema] = []

    def collect(node: JsonSchema) -> JsonSchema:
        nodes.append(node)
        return node

    _each(_inlined(dict(schema)), collect)
    unions = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
    optionals = sum(len(n.get("properties", {}).keys() - n.get("required", ())) for n in nodes)
    return unions, optionals


def _each(schema: Mapping[str, Any], change: Callable[[JsonSchema], JsonSchema]) -> JsonSchema:
    """A copy with `change` applied to each schema in it, innermost first.

    Only keywords that hold schemas are followed, so a field that is named "const" is left alone.
    """

    def follow(node: Any) -> Any:
        if isinstance(node, list):
            return [follow(inner) for inner in node]
        return _each(node, change) if isinstance(node, Mapping) else node

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, Mapping):
            copy[keyword] = {name: follow(inner) for name, inner in value.items()}
        elif keyword in _SCHEMA_LISTS:
            copy[keyword] = follow(value)
    return change(copy)


def _as_object(root: JsonSchema) -> JsonSchema:
    """Providers want a plain object at the top, so a union there becomes all its members' fields."""
    root = {
        key: value for key, value in root.items() if value is not None
    }  # some servers send null
    if root.keys() & _UNIONS:
        root = _with_union_refs_defined(root)
    choices: dict[str, list[Any]] = {}
    followed: set[str] = set()

    def gather(node: Any) -> list[str]:
        """Note the node's fields in `choices`, and return those that it always requires."""
        if not isinstance(node, dict):
            return []
        for name, field in (node.get("properties") or {}).items():
            if field not in choices.setdefault(name, []):
                choices[name].append(field)
        required = list(node.get("required") or ())
        if "$ref" in node and node["$ref"] not in followed:
            followed.add(node["$ref"])
            required += gather(_target(root, node["$ref"]))
        for member in node.get("allOf", ()):
            required += gather(member)
        for members in filter(None, (node.get("anyOf"), node.get("oneOf"))):
            first, *others = map(gather, members)
            required += [name for name in first if all(name in other for other in others)]
        return required

    composite = {key: root[key] for key in ("$ref", *_UNIONS, "not", "enum") if key in root}
    if not composite:
        return {**root, "type": "object", "properties": root.get("properties", {})}
    required = list(dict.fromkeys(gather(root)))
    flat = {key: value for key, value in root.items() if key not in (*composite, "discriminator")}
    fields = {name: f[0] if len(f) == 1 else {"anyOf": f} for name, f in choices.items()}
    flat |= {"type": "object", "properties": fields, "required": required}
    composite.pop("$ref", None)
    return _described(flat, composite)


def _with_union_refs_defined(root: JsonSchema) -> JsonSchema:
    """What is referred to inside the top-level union gets a definition, as the union will go."""
    names: dict[str, str] = {}

    def repoint(node: JsonSchema) -> JsonSchema:
        if str(ref := node.get("$ref")).startswith(tuple(f"#/{union}/" for union in _UNIONS)):
            node["$ref"] = "#/$defs/" + names.setdefault(str(ref), f"union_part_{len(names) + 1}")
        return node

    root = _each(root, repoint)
    added = {name: _target(root, ref) or {} for ref, name in names.items()}
    return {**root, "$defs": {**root.get("$defs", {}), **added}} if added else root


def _with_items(node: JsonSchema) -> JsonSchema:
    """OpenAI and Gemini refuse an array without `items`, which is how a tuple is written."""
    if isinstance(node.get("items"), list):  # a tuple in older drafts of the standard
        node["prefixItems"] = node.pop("items")
    kind = node.get("type")
    is_array = kind == "array" or (isinstance(kind, list) and "array" in kind)
    if is_array and not isinstance(node.get("items"), dict):
        positions = node.get("prefixItems", [])
        if node.get("items") is False:
            node.setdefault("maxItems", len(positions))
        kinds = list({_text(position): position for position in positions}.values())
        node["items"] = {"anyOf": kinds} if len(kinds) > 1 else next(iter(kinds), {})
    return node


def _const_as_enum(node: JsonSchema) -> JsonSchema:
    node.pop("$schema", None)
    if "const" in node:
        node["enum"] = [value := node.pop("const")]
        if type(value) in _JSON_TYPES:
            node.setdefault("type", _JSON_TYPES[type(value)])
    return node


def _with_bare_ref(node: JsonSchema) -> JsonSchema:
    """A `$ref` may have nothing beside it, but a union of one may, and so keeps a description."""
    if "$ref" in node and not node.keys() <= {"$ref", *_DEFINITIONS}:
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _basic(node: JsonSchema) -> JsonSchema:
    node.pop("prefixItems", None)
    if node.get("additionalProperties") is False:
        del node["additionalProperties"]
    return _keeping(_const_as_enum(node), "$ref", *_DEFINITIONS)


def _keeping(node: JsonSchema, *more: str) -> JsonSchema:
    """The node with the basic keywords and `more`. The others go into its description."""
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    kept = {key: value for key, value in node.items() if key in _BASIC or key in more}
    rest = {key: value for key, value in node.items() if key not in (*kept, *_ANNOTATIONS)}
    return _described(kept, rest)


def _described(node: JsonSchema, keywords: JsonSchema) -> JsonSchema:
    if words := ", ".join(f"{key}: {_text(value)}" for key, value in keywords.items()):
        node["description"] = f"{node.get('description', '')} ({words})".strip()
    return node


def _in_words(schema: JsonSchema, whole: str) -> JsonSchema:
    fields = {}
    for name, field in schema["properties"].items():
        kind = field.get("type") if isinstance(field, dict) else None
        fields[name] = _with_items({"type": kind}) if isinstance(kind, str) else {}
    return {
        "type": "object",
        "description": f"The arguments must follow this JSON Schema: {whole}",
        "properties": fields,
        "required": [name for name in schema.get("required", ()) if name in fields],
    }


def _inlined(root: JsonSchema) -> JsonSchema:
    """The schema with each reference replaced by its target, or unchanged if there is no end."""
    budget = iter(range(_MAX_INLINED_REFS))
    open_refs: list[str] = []

    def inline(node: JsonSchema) -> JsonSchema:
        if "$ref" not in node:
            return node
        ref = node.pop("$ref")
        target = _target(root, ref)
        if target is None or ref in open_refs or next(budget, None) is None:
            raise _NotExpressibleError
        open_refs.append(ref)
        merged = _each(target, inline) | node
        open_refs.pop()
        if "description" in node and "description" in target:
            merged["description"] = f"{node['description']}\n{target['description']}"
        return merged

    try:
        return _each({k: v for k, v in root.items() if k not in _DEFINITIONS}, inline)
    except _NotExpressibleError:
        return root


def _target(root: JsonSchema, ref: str) -> JsonSchema | None:
    node: Any = root if ref.startswith("#") else None
    for name in ref.split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(name) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None


def _text(value: Any) -> str:
    return to_json(value).decode()
