"""The code of release 0.1.0, from git's history."""

import os
import subprocess
import sys

from tests.cluster import ROOT

RELEASE = "64a86f1"


def why_not():
    """Empty if the release can run jobs here."""
    if sys.version_info >= (3, 13) or not hasattr(os, "memfd_create"):
        return "0.1.0 runs no job on this Python"
    found = subprocess.run(f"git cat-file -e {RELEASE}", shell=True, cwd=ROOT, capture_output=True).returncode == 0
    return "" if found else f"this copy lacks git's history, and so commit {RELEASE}"


def install_release(folder):
    """Gives the environment in which it runs."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "shared", "services"], cwd=ROOT, capture_output=True, check=True
    )
    os.makedirs(folder, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder}/shared:{folder}/services"}
