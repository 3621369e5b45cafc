import csv
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.local.models import MEDIA, SMALL_VISION

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, folder, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, cwd=folder, input="n\n" * 5, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_design_agent_goes_back_branches_and_moves_its_alias(tmp_path):
    printed = run("design_agent.py", tmp_path)
    assert "gen_v5_caption: " in printed
    assert "gen_v3_caption: " not in printed
    assert "aliases in draft: {'edited_final': 'gen_v6_caption'}" in printed
    poster = Image.open(tmp_path / "poster.png")
    red, green, blue = poster.resize((1, 1)).getpixel((0, 0))
    assert poster.width == pytest.approx(poster.height, abs=3)
    assert red < min(green, blue)


def test_a_session_runs_on_the_applications_own_transport(tmp_path):
    assert run("own_transport.py", tmp_path).count("I got 256x170") == 2


@pytest.mark.model
def test_the_support_bot_reads_a_scanned_letter(tmp_path):
    assert "1,240" in run("support_bot.py", tmp_path, "What is the new rent?", MEDIA / "scan.pdf")


@pytest.mark.model
def test_a_folder_is_labelled(tmp_path):
    run("label_folder.py", tmp_path, MEDIA, f"local:{SMALL_VISION}")
    with (tmp_path / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [Path(row["input"]).name for row in rows] == ["landscape.jpg", "logo.png", "receipt.jpg"]
    assert all(row["kind"] and not row["error"] for row in rows)
