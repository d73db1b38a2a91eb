import os
import subprocess
from pathlib import Path

import pytest

from tests.services.agent.keepers import Keeper


@pytest.fixture
def unstarted(tmp_path):
    keeper = Keeper(tmp_path)
    yield keeper
    keeper.close()
    logs = list(tmp_path.glob("spool/keeper.log"))
    assert not any("Traceback" in path.read_text() for path in logs), logs[0].read_text()


@pytest.fixture
def keeper(unstarted):
    return unstarted.start()


@pytest.fixture
def mount(unstarted):
    """Runs mount in a namespace that only this test's keeper is in."""
    if os.getuid() != 0 or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("only root can have mounts of its own")
    command = ["unshare", "--mount", "sh", "-c", "mount -t tmpfs none /dev/shm; echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        unstarted.enter = ["nsenter", "--mount", "--target", str(holder.pid)]
        unstarted.root = Path(f"/proc/{holder.pid}/root")
        yield lambda *words: subprocess.run([*unstarted.enter, "mount", *words], check=True)
