"""The README's command on the real local models."""

import subprocess
import sys

import pytest

from tests.local.models import MEDIA

pytestmark = pytest.mark.model


@pytest.mark.parametrize(
    ("file", "question", "answer"),
    [
        ("voice_note.ogg", "Which day has the meeting moved to?", "Thursday"),
        ("scan.pdf", "What is the new rent?", "1,240"),
        ("video.mp4", "When does the last ferry leave?", "6:45"),
    ],
)
def test_each_kind_of_file_gets_a_right_answer(file, question, answer):
    command = [sys.executable, "-m", "multimodal_kit", "chat", "-a", MEDIA / file, question]
    done = subprocess.run(command, capture_output=True, text=True)
    assert answer in done.stdout, done.stderr
