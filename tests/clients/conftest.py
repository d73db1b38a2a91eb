"""Workflow tools, unchanged, against a real cluster.

No test deletes a job that may still be logging in: a profile cut short can leave a lock that stalls later logins.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster import ROOT

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def launch(cluster, tmp_path):
    """Starts a tool with all its files in the test's folder. No process or job of the tool outlives the test."""
    home = str(tmp_path)
    env = {name: value for name, value in cluster.env.items() if not name.startswith(("DASK_", "SNAKEMAKE_", "XDG_"))}
    env |= {"HOME": home, "TMPDIR": home, "XDG_CACHE_HOME": home, "DASK_CONFIG": f"{home}/dask"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))

    @contextmanager
    def launch(*command, **options):
        with subprocess.Popen(command, env=env, cwd=tmp_path, text=True, **options) as tool:
            try:
                yield tool
            finally:
                if tool.poll() is None:
                    _kill_with_children(psutil.Process(tool.pid))

    earlier = set(cluster.run("qselect").stdout.split())
    yield launch
    if left := set(cluster.run("qselect").stdout.split()) - earlier:
        cluster.run("qdel", *left, status=None)
        cluster.run("batchbus", "wait", *left, status=None)


@pytest.fixture
def program(launch):
    """Runs a function of a file in programs/, in a process of its own, and gives what it returned."""

    def program(name, function, *arguments):
        with launch(sys.executable, PROGRAMS / f"{name}.py", function, *arguments, stdout=subprocess.PIPE) as tool:
            printed, _ = tool.communicate()
        assert tool.returncode == 0
        return json.loads(printed)

    return program


def _kill_with_children(parent):
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()
