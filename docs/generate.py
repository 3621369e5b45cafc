"""Writes api.md and events.schema.json from the code: uv run python docs/generate.py"""

import ast
import inspect
import json
import subprocess
import sys
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import multimodal_kit

PACKAGES = [
    "",
    ".agent",
    ".sessions",
    ".messages",
    ".metering",
    ".adapters",
    ".protocols",
    ".testing",
    ".voice",
    ".web",
    ".interop",
    ".tracing",
    ".media",
]
# What one of the library's packages offers to another, and no application needs.
INTERNAL = {
    "AssetRegistry": {"home_of", "is_same"},
    "Asset": {"content_id"},
    "multimodal_kit.media": {
        "check_limit",
        "run_in_thread",
        "sendable_copy",
        "unheard_sound",
        "unlocked_pdf",
    },
    "multimodal_kit.metering": {"UsageMeter"},
    "multimodal_kit.protocols": {"close_adapter", "engines_of", "start_adapter"},
}
HEAD = "# API reference\n\nMade from the docstrings by `docs/generate.py`.\n"


def name_of(node):
    named = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
    return getattr(named, "name", None) or getattr(named, "id", "_")


def is_public(member, owner):
    name = name_of(member)
    if isinstance(member, ast.Assign) or name in INTERNAL.get(owner.name, ()):
        return False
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
            documented = inherited or is_public(member, node)
            kept += [stub(member) if defined else member] * documented
        else:
            break
    node.body = kept or [ast.Expr(ast.Constant(...))]
    return node


def definition(value):
    """With the methods that a class inherits from one of the library's private modules."""
    node = ast.parse(inspect.getsource(value)).body[0]
    for base in getattr(value, "__bases__", ()):
        if base.__module__.startswith("multimodal_kit.sessions._"):
            node.bases = []
            methods = (it for it in definition(base).body if isinstance(it, ast.FunctionDef))
            node.body += [it for it in methods if it.name != "__init__"]
    return node


@cache
def aliases():
    """By name, the source of each top-level assignment that has a docstring, such as a type alias."""
    found = {}
    for path in sorted(Path(multimodal_kit.__file__).parent.rglob("*.py")):
        for node, following in pairwise(ast.parse(path.read_text("utf-8")).body):
            if isinstance(node, ast.Assign | ast.AnnAssign) and is_docstring(following):
                if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.List | ast.Dict):
                    node.value = None  # a table's rows are data, and no part of the interface
                found[name_of(node)] = f'{ast.unparse(node)}\n"""{following.value.value}"""'
    return found


def entry(name, value):
    if inspect.isclass(value) or inspect.isfunction(value):
        source = ast.unparse(stub(definition(value)))
    elif not (source := aliases().get(name)):
        return ""
    return f"\n### {name}\n\n```py\n{source}\n```\n"


def exports(package):
    if hasattr(package, "__all__"):
        return set(package.__all__)
    own = vars(package).items()
    return {name for name, it in own if inspect.isclass(it) and it.__module__ == package.__name__}


def api_reference():
    sections, seen = [HEAD], set()
    for suffix in PACKAGES:
        package = import_module(f"multimodal_kit{suffix}")
        sections.append(f"\n## `{package.__name__}`\n")
        for name in sorted(exports(package) - INTERNAL.get(package.__name__, set())):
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
