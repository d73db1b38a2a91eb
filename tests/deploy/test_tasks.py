"""The Makefile's tasks for Compose, typed in a copy of the checkout. One deployment serves all of these, in order."""

import json
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.cluster import ROOT, until
from tests.deploy.deployment import free_port
from tests.deploy.images import docker, images

pytestmark = [pytest.mark.containers, pytest.mark.timeout(900)]


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        self.project = f"batchbus-test-{secrets.token_hex(4)}"
        # What the make that runs these tests was given is not for the one that they run.
        inherited = {name: value for name, value in os.environ.items() if name not in ("ARGS", "MAKEFLAGS")}
        self.environment = inherited | {"COMPOSE_PROJECT_NAME": self.project}
        unwanted = shutil.ignore_patterns("__pycache__", ".env", "*.backup")
        for name in ("deploy", "requirements", "services", "shared", "tests/deploy/inside"):
            shutil.copytree(ROOT / name, folder / name, ignore=unwanted)
        for name in (".dockerignore", "LICENSE", "Makefile", "README.md", "pyproject.toml"):
            shutil.copy(ROOT / name, folder)
        shutil.copy(ROOT / "tests/deploy/compose.yaml", folder / "deploy/compose.override.yaml")

    def shell(self, line, fails=False):
        result = subprocess.run(
            line, shell=True, cwd=self.folder, env=self.environment, capture_output=True, text=True, umask=0o022
        )
        assert bool(result.returncode) == fails and "Traceback" not in result.stderr, result.stdout + result.stderr
        return result.stderr

    @contextmanager
    def draining(self, *words):
        """Starts make, and gives its process once it waits for jobs."""
        with subprocess.Popen(
            ["make", *words],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as make:
            try:
                said = ""
                while "waiting for the jobs on" not in said:
                    line = make.stderr.readline()
                    assert line, said
                    said += line
                yield make
            finally:
                if make.poll() is None:
                    os.killpg(make.pid, signal.SIGKILL)

    def on_login(self, line, user="alice"):
        home = "/root" if user == "root" else f"/home/{user}"
        return docker("exec", "-u", user, "-w", home, f"{self.project}-login-1", "sh", "-ec", line)

    def containers(self, service=None):
        labels = [f"project={self.project}", *([f"service={service}"] if service else [])]
        return set(docker("ps", "-aq", *(f"--filter=label=com.docker.compose.{label}" for label in labels)).split())

    def nodes(self):
        return json.loads(self.on_login("pbsnodes -a -F json"))["nodes"]

    def states(self):
        return {name: node["state"] for name, node in self.nodes().items()}

    def start_job(self, name, node):
        """It notes each of its starts, and runs until it is told to end."""
        line = f"echo started >> {name}; until [ -e {name}.end ]; do sleep 0.2; done"
        job = self.on_login(f"qsub -j oe -l select=1:host={node} -- /bin/sh -c '{line}'")
        until(lambda: self.on_login(f"cat {name} 2>/dev/null || :"), 60)
        return job

    def end_job(self, name, job):
        """It must have started only once, and now succeed."""
        assert self.on_login(f"touch {name}.end; timeout 120 batchbus wait {job}; cat {name}") == "started"

    def remove(self):
        docker("rm", "--force", "--volumes", f"{self.project}-keeps-home", *self.containers(), check=False)
        self.shell("cd deploy && docker compose down --volumes")
        docker("rmi", self.project, check=False)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its variables are given to the first command only."""
    checkout = Checkout(tmp_path_factory.mktemp("checkout"))
    variables = images() | {"BATCHBUS_IMAGE": checkout.project, "WEB_PORT": free_port(), "NODE_RESOURCES": "ncpus=4"}
    try:
        words = " ".join(f"{name}={value}" for name, value in variables.items())
        checkout.shell(f"make up {words} ARGS='--scale agent=2'")
        until(lambda: checkout.states() == {"n1": "free", "n2": "free"}, 60)
        yield checkout
    finally:
        checkout.remove()


def test_an_up_without_scale_keeps_every_node(site):
    agents = site.containers("agent")
    site.shell("cd deploy && docker compose up -d")
    assert site.containers("agent") == agents
    site.shell("cd deploy && docker compose up -d --scale agent=3 --scale router=2")
    everything = site.containers()
    assert "keep their old image" not in site.shell("make up")
    assert site.containers() == everything and len(site.containers("agent")) == 3


def test_adding_a_user_restarts_no_job(site):
    job, kept = site.start_job("adding", "n1"), site.containers("agent") | site.containers("login")
    site.shell("make add-user NAME=carol")
    assert site.on_login("qsub -W block=true -o id -- /usr/bin/id -u >&2; cat id", user="carol") == "2003"
    site.shell("cd deploy && BATCHBUS_USERS='alice:2001 bob:2002 carol:2003 dave:2004' docker compose up -d")
    for container in kept:
        until(lambda container=container: docker("exec", container, "id", "-u", "dave", check=False) == "2004")
    assert site.containers("agent") | site.containers("login") == kept
    site.end_job("adding", job)


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("add-user", "cannot be a user"),
        ("add-user NAME=root", "already a user"),
        ("add-user NAME=erin:2001", "uid 2001 is taken"),
        ("scale ARGS=nats1=2", "cannot scale"),
        ("scale ARGS=agent=17", "MOST_NODES=17"),
        ("backup FILE=no/such.backup", "a folder that exists"),
        ("restore", "name a backup"),
        ("restore FILE=README.md", "nothing was changed"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(site, words, why):
    before = site.containers(), site.states()
    assert why in site.shell(f"make {words}", fails=True)
    assert (site.containers(), site.states()) == before


def test_scaling_down_waits_for_the_jobs_and_can_be_interrupted(site):
    job = site.start_job("scaling", "n3")
    with site.draining("scale", "ARGS=agent=2") as make:
        assert site.states()["n3"] == "offline"
        os.killpg(make.pid, signal.SIGINT)
        assert "interrupted" in make.communicate()[1]
    assert site.states()["n3"] == "free"
    with site.draining("scale", "ARGS=router=1 agent=2") as make:
        site.end_job("scaling", job)
        said = make.communicate()[1]
        assert make.returncode == 0, said
    site.shell("make up")
    assert site.states() == {"n1": "free", "n2": "free"}
    assert [len(site.containers(service)) for service in ("agent", "router")] == [2, 1]


def test_an_upgrade_takes_a_backup_and_restarts_no_job(site):
    def releases(service):
        read = "cat /opt/batchbus/deploy/release 2>/dev/null || echo old"
        return sorted(docker("exec", container, "sh", "-c", read) for container in site.containers(service))

    job = site.start_job("upgrading", "n1")
    site.on_login("batchbus node offline n2 --reason 'a bad disk'", user="root")
    (site.folder / "deploy/image/release").write_text("new")
    assert "2 of the nodes keep their old image" in site.shell("make up")
    assert (releases("negotiator"), releases("agent")) == (["new"], ["old", "old"])
    assert len(list(site.folder.glob("deploy/before-upgrade-*.backup"))) == 1
    with site.draining("upgrade") as make:
        assert releases("agent") == ["new", "old"]
        site.end_job("upgrading", job)
        said = make.communicate()[1]
        assert make.returncode == 0, said
    assert releases("agent") == ["new", "new"]
    until(lambda: site.states() == {"n1": "free", "n2": "offline"})
    assert site.nodes()["n2"]["comment"] == "a bad disk"


def test_a_backup_is_private_and_a_failed_one_spoils_no_other(site):
    site.shell("make backup FILE='a private.backup'")
    backup = site.folder / "a private.backup"
    content = backup.read_bytes()
    assert backup.stat().st_mode & 0o777 == 0o600 and content
    site.shell("BATCHBUS_IMAGE=batchbus-test-missing make backup FILE='a private.backup'", fails=True)
    assert backup.read_bytes() == content and list(site.folder.glob(".*.backup.*")) == []


def test_a_restore_keeps_the_homes_and_the_old_stores(site):
    site.on_login("echo mine > thesis; qsub -h -N before -- /bin/true")
    site.shell("make backup FILE=today.backup")
    site.on_login("qsub -h -N after -- /bin/true")
    site.shell("make restore FILE=today.backup")
    listed = site.on_login("qstat")
    assert "before" in listed and "after" not in listed
    assert site.on_login("qsub -W block=true -o copy -- /bin/cat thesis >&2; cat copy") == "mine"
    assert "DECIDED" in docker("exec", f"{site.project}-nats1-1", "sh", "-c", "ls /store/replaced-*/*/*/streams")


def test_even_down_with_volumes_keeps_the_homes(site):
    site.shell(
        """set -e; cd deploy
        docker compose run --rm -T admin backup - > today.backup
        docker compose down --volumes
        docker compose up -d nats1 nats2 nats3
        docker compose run --rm -T admin restore - < today.backup
        docker compose up -d"""
    )
    until(
        lambda: docker("exec", f"{site.project}-login-1", "sh", "-c", "id carol && qstat", check=False).count("before")
    )
    assert site.on_login("cat thesis") == "mine" and len(site.containers("agent")) == 2


def test_a_restore_needs_nothing_to_be_there_already(site):
    site.shell("make down ARGS=--volumes")
    assert site.containers() == set()
    site.shell("make restore FILE=today.backup")
    assert "before" in site.on_login("qstat") and site.on_login("cat thesis") == "mine"


def test_a_store_is_recovered_in_place(site):
    site.on_login("qsub -h -N recovered -- /bin/true")
    site.shell(
        """set -e; cd deploy
        docker compose stop router planner negotiator aggregator
        docker compose run --rm admin recover
        docker compose start router planner negotiator aggregator"""
    )
    assert "recovered" in site.on_login("BATCHBUS_TIMEOUT=120 qstat")
