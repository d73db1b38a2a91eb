"""The code of release 0.1.0, from git's history."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.cluster import ROOT

RELEASE = "64a86f1"


def install_release(folder):
    """Gives the environment in which it runs."""
    archive = subprocess.run(["git", "archive", RELEASE, "shared", "services"], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"git's history is absent, so there is no commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": f"{folder}/shared:{folder}/services"}
