"""The units use only what systemd 239 knows, which is RHEL 8's.

Before you add to these lists, look in that release's src/core/load-fragment-gperf.gperf.m4 and unit-printf.c.
"""

import re

import pytest

from tests.cluster import ROOT

DIRECTIVES = {
    "Unit": {"After", "Description", "RefuseManualStop", "Requires", "Wants"},
    "Service": {
        "CapabilityBoundingSet",
        "Delegate",
        "DynamicUser",
        "Environment",
        "EnvironmentFile",
        "ExecReload",
        "ExecStart",
        "ExecStartPre",
        "KillMode",
        "KillSignal",
        "LogsDirectory",
        "NoNewPrivileges",
        "ProtectHome",
        "ProtectSystem",
        "Restart",
        "RestartSec",
        "RuntimeDirectory",
        "RuntimeDirectoryMode",
        "RuntimeDirectoryPreserve",
        "StandardError",
        "StandardOutput",
        "StateDirectory",
        "StateDirectoryMode",
        "TasksMax",
        "TimeoutStopSec",
        "TimeoutStartSec",
        "Type",
        "User",
    },
    "Timer": {"OnCalendar", "Persistent"},
    "Install": {"WantedBy"},
}
# 239 skips this line, and does what it says anyway. From 243 on it is needed.
HARMLESS = ("OOMPolicy", "continue")
SPECIFIERS = set("%HSit")
VARIABLES = {"MAINPID", "LISTEN"}  # $STATE_DIRECTORY and its like came with 240.
UNITS = sorted(ROOT.glob("deploy/systemd/*"))
each_unit = pytest.mark.parametrize("unit", UNITS, ids=lambda path: path.name)


def settings(unit):
    section = ""
    for line in unit.read_text().splitlines():
        if line.startswith("["):
            section = line.strip("[]")
        elif line and not line.startswith("#"):
            yield section, *line.split("=", 1)


def values(unit, *names):
    return [value for _, name, value in settings(unit) if name in names]


@each_unit
def test_systemd_239_knows_every_directive_specifier_and_variable(unit):
    for section, name, value in settings(unit):
        assert name in DIRECTIVES[section] or (name, value) == HARMLESS
        assert set(re.findall(r"%(.)", value)) <= SPECIFIERS
        assert set(re.findall(r"\$\{?([A-Z_]+)", value)) <= VARIABLES


@each_unit
def test_systemd_239_accepts_the_type(unit):
    assert values(unit, "Type") in ([], ["oneshot"])
    assert not (values(unit, "Type") and values(unit, "Restart"))


def test_nothing_restarts_the_jobs_unit_by_hand_or_through_another():
    jobs = ROOT / "deploy/systemd/batchbus-jobs.service"
    assert values(jobs, "RefuseManualStop") == ["yes"]
    assert values(jobs, "Requires", "Requisite", "BindsTo", "PartOf", "Conflicts") == []


def test_a_unit_that_may_hold_jobs_stops_only_its_own_process():
    holders = [unit for unit in UNITS if "batchbus-jobs.service" in values(unit, "Requires")]
    assert [values(unit, "KillMode") for unit in holders] == [["process"], ["process"]]
