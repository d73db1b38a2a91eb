"""Starts a job's process as PBS would: its shell, environment, folder and output files."""

import grp
import os
import pwd
import resource
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal

import msgspec
from msgspec import Struct

from batchbus.ids import WHOLE, format_id
from batchbus.jobs import Spec, output_path
from batchbus.orders import Launch
from batchbus.request import Request
from batchbus_agent.journal import Record
from batchbus_agent.processes import marking

# Each job has its own, as scripts edit their node file and remove themselves.
NODE_FILE, SCRIPT_FILE = ".nodes", ".SC"
_LIMITS = {"pcput": resource.RLIMIT_CPU, "pvmem": resource.RLIMIT_AS, "file": resource.RLIMIT_FSIZE}
_PATH = "/usr/local/bin:/usr/bin:/bin"
# A job that submits with -V must not hand these down to a job that is not in an array.
_MEMBER_VARIABLES = ("PBS_ARRAY_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID")


class CannotStart(Exception):
    pass


class Job(Struct):
    """A launch, with its parts taken out of the bundle."""

    server: str
    launch: Launch
    spec: Spec
    request: Request
    script: bytes | None
    environment: bytes

    @property
    def here(self) -> dict[str, int]:
        """What it has of this node, which is its first."""
        return self.request.amounts(self.launch.slots)[self.launch.slots[0].node]


class Spawner:
    def __init__(self) -> None:
        self._user = pwd.getpwuid(os.getuid())
        self._null = os.open(os.devnull, os.O_RDWR)

    def spawn(self, job: Job, record: Record) -> subprocess.Popen[bytes]:
        """Fills in the record's paths as it goes."""
        if job.launch.origin.user != self._user.pw_name:
            raise CannotStart(f"this node runs jobs for {self._user.pw_name} only")
        try:
            with ExitStack() as descriptors, marking(record.mark):
                return self._spawn(job, record, descriptors)
        except subprocess.SubprocessError:
            raise CannotStart("its nice, pcput, pvmem or file is beyond what this node allows") from None
        except OSError as error:
            raise CannotStart(f"{error.strerror}: {error.filename}" if error.filename else str(error)) from None

    def _spawn(self, job: Job, record: Record, descriptors: ExitStack) -> subprocess.Popen[bytes]:
        spec = job.spec
        stdout = stderr = self._null
        if spec.join != "eo":
            record.stdout, stdout = self._output(job, record, descriptors, "o")
        if spec.join != "oe":
            record.stderr, stderr = self._output(job, record, descriptors, "e")
        if spec.join == "oe":
            record.stderr, stderr = record.stdout, stdout
        elif spec.join == "eo":
            record.stdout, stdout = record.stderr, stderr
        os.mkdir(record.tmpdir, 0o700)
        _write(record.files + NODE_FILE, _node_file(job), 0o644)
        shell = spec.shell or self._user.pw_shell or "/bin/sh"
        folder = spec.directory or self._user.pw_dir
        environment = self._environment(job, record, shell, folder)
        stdin = self._null
        if job.script is None:
            arguments = _in_group(spec.group, [_program(spec.command[0], environment, folder), *spec.command[1:]])
            program = arguments[0]
        else:
            _write(script := record.files + SCRIPT_FILE, job.script, 0o700)
            # As in PBS, a login shell reads the script's name from its input. That works in every kind of shell.
            program, arguments = shell, [f"-{os.path.basename(shell)}"]
            stdin, feed = os.pipe()
            descriptors.callback(os.close, stdin)
            with open(feed, "wb", buffering=0) as pipe:
                pipe.write(os.fsencode(f"exec {shlex.join(_in_group(spec.group, [script]))}\n"))
        return subprocess.Popen(
            arguments,
            executable=program,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=folder,
            env=environment,
            umask=spec.umask,
            start_new_session=True,
            preexec_fn=_limiter(job.request),
        )

    def _output(self, job: Job, record: Record, descriptors: ExitStack, letter: Literal["o", "e"]) -> tuple[str, int]:
        spec, workdir = job.spec, job.launch.origin.workdir
        path = output_path(spec, workdir, record.job_id, letter)
        if path == os.devnull:
            return path, self._null
        path = os.path.join(self._user.pw_dir, path)
        if os.path.isdir(path):
            in_folder = msgspec.structs.replace(spec, stdout=f"{path}/", stderr=f"{path}/")
            path = output_path(in_folder, workdir, record.job_id, letter)
        # A rerun adds to its output. O_NONBLOCK keeps a pipe with no reader from hanging the keeper.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
        descriptor = os.open(path, flags | os.O_TRUNC * (record.attempt.number == 1), 0o666 & ~spec.umask)
        descriptors.callback(os.close, descriptor)
        os.set_blocking(descriptor, True)
        return path, descriptor

    def _environment(self, job: Job, record: Record, shell: str, folder: str) -> dict[str, str]:
        user, request, attempt = self._user, job.request, record.attempt
        first = request.chunks[0]
        threads = str(first.layout.get("ompthreads", first.needs.get("ncpus", 1)))
        environment: dict[str, str] = {"PATH": _PATH, "OMP_NUM_THREADS": threads}
        environment |= msgspec.json.decode(job.environment)
        for name in _MEMBER_VARIABLES:
            environment.pop(name, None)
        if attempt.index != WHOLE:
            ids = format_id(attempt.job, job.server, array=True), str(attempt.index), str(attempt.index)
            environment |= zip(_MEMBER_VARIABLES, ids, strict=True)
        if record.node_gpus:
            # The keeper may itself have been given only some of the machine's.
            names = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(names[i] if i < len(names) else str(i) for i in record.gpus)
        return environment | {
            "HOME": user.pw_dir,
            "USER": user.pw_name,
            "LOGNAME": user.pw_name,
            "SHELL": shell,
            "PWD": folder,
            "TMPDIR": record.tmpdir,
            "ENVIRONMENT": "BATCH",
            "NCPUS": threads,
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": record.job_id,
            "PBS_JOBNAME": job.spec.name,
            "PBS_JOBDIR": user.pw_dir,
            "PBS_QUEUE": request.queue,
            "PBS_NODEFILE": record.files + NODE_FILE,
            "PBS_NODENUM": "0",
            "PBS_TASKNUM": "1",
            # Scripts from Torque, and from sites with variables of their own, size themselves by these.
            "PBS_NCPUS": str(request.usage.get("ncpus", 0)),
            "PBS_NP": str(request.processes),
            "PBS_NUM_NODES": str(len({slot.node for slot in job.launch.slots})),
            "PBS_NUM_PPN": str(first.layout.get("mpiprocs", 1)),
        }


def _limiter(request: Request) -> Callable[[], None] | None:
    """Sets the limits that the kernel keeps for each process. That slows a spawn, so only jobs with any get it."""
    asked = {
        name: value for name in ("nice", *_LIMITS) if isinstance(value := request.resources.get(name), int) and value
    }

    def limit() -> None:
        for name, value in asked.items():
            if name == "nice":
                os.nice(value)
            else:
                hard = resource.getrlimit(_LIMITS[name])[1]
                most = value if hard == resource.RLIM_INFINITY else min(value, hard)
                resource.setrlimit(_LIMITS[name], (most, most))

    return limit if asked else None


def _write(path: str, content: bytes, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def _node_file(job: Job) -> bytes:
    """A line for each MPI process, which is one for each chunk unless mpiprocs says more."""
    lines = [(s.node, s.count * job.request.chunks[s.chunk].layout.get("mpiprocs", 1)) for s in job.launch.slots]
    return "".join(f"{node}\n" * count for node, count in lines).encode()


def _program(name: str, environment: dict[str, str], folder: str) -> str:
    """Looked for as the submitter's shell would, and as the job itself would."""
    if os.path.isabs(name):
        return name
    places = [os.path.join(start, name) for start in (folder, environment.get("PBS_O_WORKDIR", folder))]
    search = f"{environment.get('PBS_O_PATH', '')}:{environment['PATH']}".lstrip(":")
    found = next(filter(os.path.exists, places), None) if "/" in name else shutil.which(name, path=search)
    if found is None:
        raise CannotStart(f"there is no program {name}")
    return found


def _in_group(name: str, command: list[str]) -> list[str]:
    """Only sg lets a process that is not root's change its group."""
    if not name:
        return command
    try:
        gid = grp.getgrnam(name).gr_gid
    except KeyError:
        raise CannotStart(f"this node has no group {name}") from None
    if gid not in (os.getgid(), *os.getgroups()) and os.getuid() != 0:
        raise CannotStart(f"its owner is not in the group {name}")
    return command if gid == os.getgid() else ["/usr/bin/sg", name, f"exec {shlex.join(command)}"]
