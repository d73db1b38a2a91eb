"""The demo, from the checkout and from a wheel."""

import os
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


def impatient_demo(change, **environment):
    """Runs the demo after a line that changes it. Gives its complaints, once all that it started has closed them."""
    program = f"from deploy.demo import run as demo; demo.NOTE_SECONDS = 0.5; {change}; demo.main()"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def test_the_demo_names_a_command_that_hangs_and_gives_up():
    said = impatient_demo("demo.COMMAND_SECONDS = 2; demo.tour = lambda: demo.run('sleep 1000 | cat')")
    assert 'still waiting for "sleep 1000 | cat"' in said
    assert "the end of cluster/logs/router.log" in said
    assert said.endswith('the demo failed: it waited 2 s for "sleep 1000 | cat"\n')


def test_the_demo_gives_up_on_a_cluster_that_never_starts(tmp_path):
    server = tmp_path / "nats-server"
    server.write_text('#!/bin/sh\n[ "$1" = --version ] || exec sleep 1000\necho v2.14.5\n')
    server.chmod(0o755)
    said = impatient_demo("demo.START_SECONDS = 2", BATCHBUS_NATS_SERVER=str(server))
    assert "still waiting for the cluster to start" in said
    assert said.endswith("the demo failed: it waited 2 s for the cluster to start\n")
