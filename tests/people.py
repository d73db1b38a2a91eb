"""Real Unix users, made for a run of the tests or benchmarks and removed after it."""

import json
import os
import pwd
import re
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from tests.cluster import ROOT, Cluster

# For programs that need only the standard library.
SYSTEM_PYTHON = "/usr/bin/python3"


class Person:
    def __init__(self, name, programs):
        entry = pwd.getpwnam(name)
        self.name, self.uid, self.gid, self.home = name, entry.pw_uid, entry.pw_gid, Path(entry.pw_dir)
        self.env = {"PATH": f"{programs}:/usr/bin:/bin", "HOME": str(self.home), "LOGNAME": name}

    def run(self, cluster, *command, status=0, input="", env=None):
        environment = self.env | ({"BATCHBUS_DIR": str(cluster.folder)} if cluster else {}) | (env or {})
        identity = {"user": self.uid, "group": self.gid, "extra_groups": os.getgrouplist(self.name, self.gid)}
        result = subprocess.run(
            command, env=environment, cwd=self.home, input=input, capture_output=True, text=True, **identity
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert status is None or result.returncode == status, (result.returncode, result.stderr)
        return result

    def shell(self, cluster, line, *options):
        return self.run(cluster, "qsub", *options, "--", "/bin/sh", "-c", line).stdout.strip()

    def ask(self, cluster, verb, message):
        """Straight to the gate, past the checks that the commands make."""
        program = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); "
        program += "s.sendall(sys.stdin.buffer.read()); print(s.makefile().readline())"
        line = f"{verb} {json.dumps(message)}\n"
        return json.loads(self.run(None, SYSTEM_PYTHON, "-c", program, cluster.folder / "gate.sock", input=line).stdout)


class People:
    """Alice and Bob share the group `team`. They get a copy of the commands, as ours may be in root's home."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="batchbus-people-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        tag = secrets.token_hex(3)
        self.team, self._names = f"bb-team-{tag}", [f"bb-{name}-{tag}" for name in ("alice", "bob", "carol")]
        subprocess.run(["groupadd", self.team], check=True)
        for name, groups in zip(self._names, (self.team, self.team, ""), strict=True):
            options = ["--user-group", "--groups", groups, "--shell", "/bin/bash", "--no-log-init"]
            subprocess.run(["useradd", *options, "--create-home", "--base-dir", self.folder, name], check=True)
            (self.folder / name).chmod(0o700)
        programs = self._install()
        self.alice, self.bob, self.carol = (Person(name, programs) for name in self._names)
        return self

    def __exit__(self, *_):
        for name in self._names:
            subprocess.run(["userdel", "--force", name], check=True, capture_output=True)
        subprocess.run(["groupdel", self.team], check=True)
        shutil.rmtree(self.folder)

    def cluster(self, site='name = "test"', options=("--multi-user",), **more):
        return Cluster(self.public_folder(), site, options=options, **more)

    def public_folder(self):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        folder.chmod(0o755)
        return folder

    def _install(self):
        library, programs = self.folder / "lib", self.folder / "bin"
        programs.mkdir()
        for package in (*ROOT.glob("shared/batchbus"), *ROOT.glob("services/batchbus_*"), *_libraries()):
            (shutil.copytree if package.is_dir() else shutil.copy)(package, library / package.name)
        start = f"#!{self._python()}\nimport sys\nsys.path.insert(0, {str(library)!r})\n"
        for name, target in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"].items():
            module, function = target.split(":")
            (programs / name).write_text(f"{start}from {module} import {function}\nsys.exit({function}())\n")
        (programs / "with-batchbus").write_text(f"{start}exec(sys.stdin.read())\n")
        subprocess.run(["chmod", "-R", "a+rX", library], check=True)
        subprocess.run(["chmod", "-R", "755", programs], check=True)
        return programs

    def _python(self):
        """How others can start the Python that runs the tests, which is the one that our libraries are built for."""
        ours = Path(sys.executable).resolve()
        if all(folder.stat().st_mode & stat.S_IXOTH for folder in ours.parents):
            return str(ours)
        copy = self.folder / "python"
        unused = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
        shutil.copytree(Path(sys.base_prefix, sys.platlibdir), copy / sys.platlibdir, symlinks=True, ignore=unused)
        (copy / "bin").mkdir()
        shutil.copy(ours, copy / "bin/python")
        subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
        return f"/usr/bin/env -S LD_LIBRARY_PATH={copy / sys.platlibdir} {copy}/bin/python"


def _libraries():
    """The packages and modules of every library that batchbus runs with."""
    names = re.findall(r"^([\w.-]+)==", (ROOT / "requirements/image.txt").read_text(), re.MULTILINE)
    libraries = [library for name in names for library in metadata.distributions(name=name)]
    tops = {library.locate_file(file.parts[0]) for library in libraries for file in library.files}
    return [path for path in tops if path.name not in ("..", "__pycache__")]
