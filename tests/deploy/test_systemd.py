"""The units, under a real systemd with cgroup v2: User-mode Linux boots this machine's, with the image's batchbus."""

import shutil

import pytest

from batchbus_cli.launcher.server_binary import find_server
from tests.cluster import ROOT
from tests.deploy.images import docker, images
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


@pytest.mark.containers
@pytest.mark.timeout(900)
@pytest.mark.skipif(
    not all(map(shutil.which, ("linux.uml", "/lib/systemd/systemd", "/usr/bin/python3.11"))),
    reason="it needs user-mode-linux, systemd and Debian's Python 3.11",
)
def test_the_units_run_a_cluster_and_a_restart_leaves_jobs_running(tmp_path):
    container = docker("create", images()["BATCHBUS_IMAGE"])
    try:
        docker("cp", f"{container}:/opt/batchbus", tmp_path)
    finally:
        docker("rm", container)
    (tmp_path / "test.service").write_text(UNIT)
    printed = boot(tmp_path, INIT.format(folder=tmp_path, server=find_server(), root=ROOT))
    assert [line for line in printed.splitlines() if line.startswith("passed")] == [
        "passed: jobs outlive a restart, in their groups",
        "passed: there is a backup, and the accounting log has their exit status",
    ], printed
