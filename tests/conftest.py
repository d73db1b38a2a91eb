import os
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from tests.cluster import Cluster
from tests.people import People

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """For tests that break nothing and leave no job behind."""
    with Cluster(tmp_path_factory.mktemp("shared"), nodes=("n1:ncpus=8:mem=64gb", "n2:ncpus=8:mem=64gb")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, tmp_path):
    shared_cluster.work = tmp_path
    return shared_cluster


@pytest.fixture
def own_cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def people():
    if os.getuid() != 0:
        pytest.skip("only root can make Unix users and run jobs as them")
    with People() as made:
        yield made


@pytest.fixture(scope="session")
def lab(people):
    """A multi-user cluster, for tests that break nothing. Carol manages it."""
    site = f'name = "lab"\nmanagers = ["{people.carol.name}"]'
    with people.cluster(site, nodes=("n1:ncpus=8:mem=64gb", "n2:ncpus=8:mem=64gb")) as cluster:
        yield cluster


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=128m,mode=700", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("only root can mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
