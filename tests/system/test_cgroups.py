"""Few machines would give a test their memory controller, so these boot User-mode Linux on this one's files."""

import os
import shutil
import sys

import pytest

from batchbus_admin.launcher.server_binary import find_server
from batchbus_agent.cgroups import take_cgroups
from tests.cluster import ROOT
from tests.uml import boot

INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/run BATCHBUS_TMPDIR=/run BATCHBUS_NATS_SERVER='{server}'
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run; mount -t tmpfs none /var/spool
ip link set lo up
cd '{root}'
'{python}' -m pytest -q --tb=short --color=no -p no:cacheprovider --basetemp /run/tests tests/system/under_cgroups.py
echo "status $?"
echo o > /proc/sysrq-trigger; sleep 10
"""


@pytest.mark.timeout(400)
@pytest.mark.skipif(not shutil.which("linux.uml") or os.getuid() != 0, reason="it needs root and user-mode-linux")
def test_limits_by_cgroup_v2(tmp_path):
    printed = boot(tmp_path, INIT.format(server=find_server(), root=ROOT, python=sys.executable))
    assert "status 0" in printed and "6 passed" in printed, printed


def test_a_group_without_the_controllers_is_left_alone(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    assert take_cgroups(str(tmp_path)) is None and len(list(tmp_path.iterdir())) == 1
