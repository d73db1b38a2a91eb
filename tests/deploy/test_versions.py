"""What is tested is what is promised and shipped."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from batchbus.bus import nats_version
from batchbus_admin.launcher import nats_release
from tests.cluster import ROOT
from tests.deploy.images import PYTHON_VERSION

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [Requirement(text) for text in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["plot"]]


def locked(lock, name):
    return Version(re.search(rf"^{name}==(\S+)", (ROOT / f"requirements/{lock}.txt").read_text(), re.MULTILINE)[1])


def found_in(pattern, *paths):
    return {found for path in paths for found in re.findall(pattern, (ROOT / path).read_text())}


@pytest.mark.parametrize("requirement", REQUIREMENTS, ids=lambda requirement: requirement.name)
def test_the_lowest_lock_has_the_lowest_version_that_is_allowed(requirement):
    (floor,) = (Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
    assert locked("lowest", requirement.name) == floor, "name a version that exists, and run: make lock"


def test_no_release_of_nats_py_after_the_tested_one_is_allowed():
    (allowed,) = (requirement.specifier for requirement in REQUIREMENTS if requirement.name == "nats-py")
    tested = locked("dev", "nats-py")
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}.0" not in allowed


def test_ci_runs_the_oldest_python_that_is_allowed():
    assert found_in(r"oldest_python=(\S+)", ".ci/run") == {PROJECT["requires-python"].removeprefix(">=")}


def test_the_container_tests_use_the_default_images_python():
    assert found_in(r"python:([\d.]+)-slim", "deploy/Dockerfile", "deploy/compose.yaml") == {PYTHON_VERSION}


def test_every_default_nats_server_is_one_recent_release():
    (version,) = found_in(r"nats:([\d.]+)-alpine", "deploy/compose.yaml", "deploy/kubernetes/nats.yaml")
    assert nats_version.is_recent(version) and nats_release.VERSION.removeprefix("v") == version
