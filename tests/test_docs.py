"""The manual's code runs, and its links lead somewhere."""

import ast
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import multimodal_kit
from multimodal_kit import limits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"^```python( no-run)?\n(.*?)^```", re.DOTALL | re.MULTILINE)
RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if started := eval(code):
    asyncio.run(started)
"""


def imports_of(block):
    tree = ast.parse(block)
    return "\n".join(
        ast.unparse(n) for n in tree.body if isinstance(n, ast.Import | ast.ImportFrom)
    )


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != TUTORIAL and BLOCK.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
@pytest.mark.slow
def test_a_pages_code_runs(page, tmp_path):
    """A block that is marked no-run needs keys, servers or real models; only its imports run."""
    shutil.copytree(ROOT / "examples" / "media", tmp_path / "examples" / "media")
    blocks = BLOCK.findall(page.read_text("utf-8"))
    program = "\n".join(imports_of(block) if no_run else block for no_run, block in blocks)
    command = [sys.executable, "-X", "utf8", "-c", RUNNER, page.name]
    done = subprocess.run(
        command, input=program, cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    for name in re.findall(r"\badapters\.([A-Z]\w+)", "".join(block for _, block in blocks)):
        assert hasattr(multimodal_kit.adapters, name)


def tutorial_commands(folder):
    """Write the tutorial's files as a reader would, and yield each command with its output."""
    shutil.copytree(ROOT / "examples" / "media", folder, dirs_exist_ok=True)
    page = TUTORIAL.read_text("utf-8")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            adds, name = re.match(r"# (add to )?(\S+)\n", block).groups()
            with (folder / name).open("a" if adds else "w", encoding="utf-8") as file:
                file.write(block)
        elif language == "console":
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, *output = step.splitlines()
                yield command, [line for line in output if line != "..."]


def output_of(command, folder):
    program, *arguments = shlex.split(command)
    python = [sys.executable] if program == "python" else [sys.executable, "-m", program]
    done = subprocess.run([*python, *arguments], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_tutorials_application_passes_its_own_tests(tmp_path):
    *_, (command, (passed,)) = tutorial_commands(tmp_path)
    assert passed in output_of(command, tmp_path)
    output_of("python -c 'import server'", tmp_path)


@pytest.mark.model
@pytest.mark.timeout(1800)
def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    """The model may put an answer in other words, so case and full stops are not compared."""
    for command, lines in tutorial_commands(tmp_path):
        printed = output_of(command, tmp_path).lower()
        for line in lines:
            assert line.lower().rstrip(".") in printed, command
    assert (tmp_path / "claims.txt").read_text() == "user_upload_001\n"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_generated_pages_are_current():
    reference = runpy.run_path(str(ROOT / "docs" / "generate.py"))["api_reference"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == reference, (
        "run: uv run python docs/generate.py"
    )
    published = json.loads((ROOT / "docs" / "events.schema.json").read_text("utf-8"))
    assert published == multimodal_kit.event_schema(), "run: uv run python docs/generate.py"


def test_the_limits_page_names_every_setting():
    page = (ROOT / "docs" / "limits.md").read_text("utf-8")
    names = [*vars(limits.Limits()), *vars(limits.GatewayLimits())]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_install_page_names_every_extra():
    page = (ROOT / "docs" / "install.md").read_text("utf-8")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert [name for name in project["optional-dependencies"] if f"`{name}`" not in page] == []
