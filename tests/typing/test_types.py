import subprocess
import sys
from pathlib import Path

import pytest

CALLER = Path(__file__).with_name("caller.py")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_a_callers_code_has_the_types_that_it_expects(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it looks for a newer version
    command = [sys.executable, "-m", *checker, CALLER]
    done = subprocess.run(command, cwd=CALLER.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
