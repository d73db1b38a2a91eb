"""The demo, from the checkout and from a wheel."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.cluster import ROOT

SHOWN = [
    "Resource_List.uvsize = small",
    "Resource_List.uvsize = large",
    "Resource_List.mem = 1gb",
    'quota "normal"',
    "did you mean 60gb?",
    "the sum of 1 to 100000 is 5000050000",
    'type="job"/>',
]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def python_with_wheel(tmp_path):
    """A new environment that borrows this one's libraries, but not its link to the checkout."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--offline",
        "--no-cache",
        "--no-deps",
        "--python",
        python,
        *tmp_path.glob("*.whl"),
    )
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    return python


def test_the_demo_runs_outside_the_checkout_from_a_wheel(python_with_wheel, tmp_path):
    where = run(python_with_wheel, "-c", "import batchbus_agent; print(batchbus_agent.__file__)", cwd=tmp_path)
    assert Path(where).is_relative_to(tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    printed = run(python_with_wheel, "deploy/demo/run.py", cwd=tmp_path)
    assert [text for text in SHOWN if text not in printed] == []
