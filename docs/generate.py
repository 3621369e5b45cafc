"""Writes api.md and events.schema.json from the code: uv run python docs/generate.py"""

import ast
import inspect
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import multimodal_kit

PACKAGES = [
    "",
    ".adapters",
    ".protocols",
    ".testing",
    ".voice",
    ".web",
    ".interop",
    ".tracing",
    ".media",
]
HEAD = "# API reference\n\nMade from the docstrings by `docs/generate.py`.\n"


def is_public(node):
    named = node.target if isinstance(node, ast.AnnAssign) else node
    name = getattr(named, "name", None) or getattr(named, "id", "_")
    return name == "__init__" or not name.startswith("_")


def is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def stub(node):
    """The definition with only its public signatures, fields and docstrings."""
    kept, documented = [], True
    for member in node.body:
        if is_docstring(member):
            kept += [member] * documented
        elif isinstance(node, ast.ClassDef):
            defined = isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
            inherited = isinstance(member, ast.Assign) and "_FromInfo" in ast.unparse(member)
            documented = inherited or is_public(member)
            kept += [stub(member) if defined else member] * documented
        else:
            break
    node.body = kept or [ast.Expr(ast.Constant(...))]
    return node


def entry(name, value):
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return ""
    source = ast.unparse(stub(ast.parse(inspect.getsource(value)).body[0]))
    return f"\n### {name}\n\n```py\n{source}\n```\n"


def api_reference():
    sections, seen = [HEAD], set()
    for suffix in PACKAGES:
        package = import_module(f"multimodal_kit{suffix}")
        sections.append(f"\n## `{package.__name__}`\n")
        for name in sorted(package.__all__):
            value = getattr(package, name)
            if id(value) not in seen:
                seen.add(id(value))
                sections.append(entry(name, value))
    command = [
        sys.executable,
        "-m",
        "ruff",
        "format",
        "--stdin-filename",
        Path(__file__).with_name("api.md"),
    ]
    return subprocess.check_output(command, input="".join(sections), encoding="utf-8")


if __name__ == "__main__":
    here = Path(__file__).parent
    (here / "api.md").write_text(api_reference(), "utf-8", newline="\n")
    schema = json.dumps(multimodal_kit.event_schema(), indent=1)
    (here / "events.schema.json").write_text(f"{schema}\n", "utf-8", newline="\n")
