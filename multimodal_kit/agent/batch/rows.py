"""An input's row, as a DataFrame takes it."""

from typing import Any

from multimodal_kit.agent.reply import Reply, plain
from multimodal_kit.errors import redact
from multimodal_kit.usage import Usage

Row = dict[str, Any]


def answered(name: str | None, reply: Reply[Any]) -> Row:
    row = _columns(name, reply.usage) | {
        "output": reply.output,
        "model": reply.model,
        "degradations": [degradation.reason for degradation in reply.degradations],
    }
    if reply.finish_reason != "stop":
        row["error"] = f"The turn ended with: {reply.finish_reason}"
    fields = plain(reply.output)
    for field, value in fields.items() if isinstance(fields, dict) else ():
        row[f"output_{field}" if field in row else field] = value
    return row


def failed(name: str | None, error: Exception) -> Row:
    usage = getattr(error, "usage", None) or Usage.zero()
    return _columns(name, usage) | {"error": redact(f"{type(error).__name__}: {error}")}


def _columns(name: str | None, usage: Usage) -> Row:
    return {
        "input": name,
        "output": None,
        "error": None,
        "model": None,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost": None if usage.cost is None else float(usage.cost),
        "degradations": [],
    }
