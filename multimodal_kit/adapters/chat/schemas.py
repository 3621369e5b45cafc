"""Output schemas, in the subset that providers enforce or else as words in the prompt."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

_KEPT = ("type", "enum", "const", "description", "required")
_DROPPED = ("title", "discriminator", "additionalProperties", "$schema")


class _OpenError(Exception):
    """The schema allows values that the subset cannot express."""


def schema_note(schema: Mapping[str, Any]) -> str:
    return (
        "Give your final answer as one JSON object, with no other text, that follows this "
        f"JSON Schema:\n{to_json(dict(schema)).decode()}"
    )


def closed_schema(schema: Mapping[str, Any], *, all_required: bool) -> dict[str, Any] | None:
    """The schema with closed objects and with its bounds put in words, if it can be so written.

    Whatever follows the result has the original's shape. Free-form objects, tuples and values of
    any type give `None`.
    """
    try:
        return _close(schema, all_required)
    except _OpenError:
        return None


def is_recursive(schema: Mapping[str, Any]) -> bool:
    bodies = {name: to_json(body).decode() for name, body in schema.get("$defs", {}).items()}
    while leaves := [
        name for name, body in bodies.items() if not any(f'/{n}"' in body for n in bodies)
    ]:
        bodies = {name: body for name, body in bodies.items() if name not in leaves}
    return bool(bodies) or b'"$ref":"#"' in to_json(dict(schema))


def _close(node: Any, all_required: bool) -> dict[str, Any]:
    if not isinstance(node, Mapping) or node.get("additionalProperties") or "prefixItems" in node:
        raise _OpenError
    closed: dict[str, Any] = {}
    bounds = []
    for key, value in node.items():
        if key in ("properties", "$defs"):
            closed[key] = {name: _close(inner, all_required) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf"):
            closed["anyOf"] = [_close(inner, all_required) for inner in value]
        elif key == "items":
            closed[key] = _close(value, all_required)
        elif key in _KEPT:
            closed[key] = value
        elif key not in _DROPPED:
            bounds.append(f"{key}: {to_json(value).decode()}")
    if "$ref" in node:  # it may have no siblings, but for the root's definitions
        return {"$ref": node["$ref"], **{k: v for k, v in closed.items() if k == "$defs"}}
    if closed.get("type") == "object":
        if "properties" not in closed:
            raise _OpenError
        closed["additionalProperties"] = False
        if all_required:
            closed["required"] = list(closed["properties"])
    elif not closed.keys() & {"type", "anyOf", "enum", "const"}:
        raise _OpenError
    if bounds:
        closed["description"] = f"{closed.get('description', '')} ({', '.join(bounds)})".strip()
    return closed
