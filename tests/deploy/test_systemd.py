"""The units, under a real systemd with cgroup v2: User-mode Linux boots this machine's, with a new install."""

import shutil
import subprocess
import sys

import pytest

from batchbus_admin.launcher.server_binary import find_server
from tests.cluster import ROOT
from tests.people import SYSTEM_PYTHON
from tests.uml import boot

INIT = """#!/bin/sh
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /run
mkdir /run/etc /run/units /run/test /run/bin
mount --bind '{folder}' /run/test
cp '{server}' /run/bin/nats-server; mount --bind /run/bin /usr/local/bin
(cd /etc; cp -a passwd group nsswitch.conf os-release login.defs ld.so.cache alternatives /run/etc)
cp '{root}'/deploy/systemd/* /run/test/*.service /run/units; cp '{root}/tests/deploy/inside/under-systemd.sh' /run
echo 127.0.0.1 localhost host1 > /run/etc/hosts; mount --bind /run/etc /etc
for folder in /opt /home /tmp /var; do mount -t tmpfs -o mode=755 none $folder; done
mkdir -m 1777 /var/tmp; mkdir /var/lib /var/log /var/spool /opt/batchbus; mount --bind /run/test/batchbus /opt/batchbus
for target in sysinit basic; do printf '[Unit]\\nDescription=Nothing\\n' > /run/units/$target.target; done
printf '[Manager]\\nDefaultStandardOutput=tty\\n' > /run/system.conf
mkdir /etc/systemd; cp /run/system.conf /etc/systemd; hostname host1; ip link set lo up
# None of this machine's own units is started.
SYSTEMD_UNIT_PATH=/run/units exec /lib/systemd/systemd --unit=test.service --show-status=no
"""
UNIT = """[Service]
ExecStart=/bin/sh /run/under-systemd.sh
ExecStopPost=/bin/sh -c 'echo o > /proc/sysrq-trigger; sleep 10'
"""


def install(folder):
    """As docs/deploy.md does, for a guest that will have the folder as /opt/batchbus."""
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "-q", "--no-deps"]
    subprocess.run([*pip, "--require-hashes", "-r", ROOT / "requirements/image.txt"], check=True)
    subprocess.run([*pip, "--no-build-isolation", ROOT], check=True)
    for program in (folder / "bin").iterdir():
        if not program.is_symlink():
            program.write_bytes(program.read_bytes().replace(bytes(folder), b"/opt/batchbus"))


@pytest.mark.containers
@pytest.mark.timeout(900)
@pytest.mark.skipif(
    not all(map(shutil.which, ("linux.uml", "/lib/systemd/systemd", SYSTEM_PYTHON))),
    reason="it needs user-mode-linux, systemd and Debian's Python",
)
def test_the_units_run_a_cluster_and_a_restart_leaves_jobs_running(tmp_path):
    install(tmp_path / "batchbus")
    (tmp_path / "test.service").write_text(UNIT)
    printed = boot(tmp_path, INIT.format(folder=tmp_path, server=find_server(), root=ROOT))
    assert [line for line in printed.splitlines() if line.startswith("passed")] == [
        "passed: jobs outlive a restart, in their groups",
        "passed: the jobs' unit refuses a restart",
        "passed: there is a backup, and the accounting log has their exit status",
        "passed: the backup and the accounting log each go on when the other fails",
        "passed: a delegated group is found without its mark, and no other is taken",
        "passed: the jobs' unit can be ended on purpose",
        "passed: each core service has its own credential, and cannot read another's",
    ], printed
