"""Starts a job's process as PBS would: its shell, environment, folder and output files. It runs as the job's owner."""

import os
import resource
import secrets
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal

import msgspec
from msgspec import Struct

from batchbus.ids import WHOLE, format_id
from batchbus.messages.node_protocol import Launch
from batchbus.model.job import Spec, output_path
from batchbus.model.request import Request
from batchbus_agent.keeper.files import NODE_FILE, SCRIPT_FILE
from batchbus_agent.keeper.journal import Record
from batchbus_agent.keeper.tracking import tracked_as
from batchbus_agent.keeper.users import CannotStart, User, group_name

_LIMITS = {"pcput": resource.RLIMIT_CPU, "pvmem": resource.RLIMIT_AS, "file": resource.RLIMIT_FSIZE}
_PATH = "/usr/local/bin:/usr/bin:/bin"
_NODE_VARIABLES = {name: os.environ[name] for name in ("TZ",) if name in os.environ}
# A job that submits with -V must not hand these down to a job that is not in an array.
_MEMBER_VARIABLES = ("PBS_ARRAY_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID")


class Job(Struct):
    """A launch, with its parts taken out of the bundle."""

    server: str
    launch: Launch
    spec: Spec
    request: Request
    script: bytes | None
    environment: bytes
    record: Record
    node: str
    preamble: bytes = b""  # What the prologue wrote.
    cgroup: int | None = None  # The descriptor that it joins by.

    @property
    def here(self) -> dict[str, int]:
        """What it has of this node."""
        return self.request.amounts(self.launch.slots)[self.node]

    def node_file(self) -> bytes:
        """A line for each MPI process, which is one for each chunk unless mpiprocs says more."""
        lines = [(s.node, s.count * self.request.chunks[s.chunk].layout.get("mpiprocs", 1)) for s in self.launch.slots]
        return "".join(f"{node}\n" * count for node, count in lines).encode()


class Spawned(Struct, omit_defaults=True):
    """A first process, or why there is none: `error` is the job's doing, and `fault` the node's."""

    pid: int = 0
    stdout: str = ""
    stderr: str = ""
    error: str = ""
    fault: str = ""
    unsure: bool = False  # It may have started after all.


def spawn(job: Job, user: User, gid: int) -> Spawned:
    spawned = Spawned()
    try:
        with ExitStack() as descriptors, tracked_as(job.record.tracking_id):
            process = _spawn(job, user, gid, spawned, descriptors)
        # The keeper reaps it, and Popen must not.
        spawned.pid, process.returncode = process.pid, 0
    except (CannotStart, ValueError) as error:
        spawned.error = str(error)
    except subprocess.SubprocessError:
        spawned.error = "its nice, pcput, pvmem or file is beyond what this node allows"
    except OSError as error:
        spawned.error = f"{error.strerror}: {error.filename}" if error.filename else str(error)
    return spawned


def _spawn(job: Job, user: User, gid: int, spawned: Spawned, descriptors: ExitStack) -> subprocess.Popen[bytes]:
    spec = job.spec
    stdin = stdout = stderr = os.open(os.devnull, os.O_RDWR)
    descriptors.callback(os.close, stdin)
    # Its errors first, so that there is somewhere to say what is wrong with the other.
    if spec.join != "oe":
        spawned.stderr, stderr = _output(job, user, descriptors, "e") or ("", stderr)
    if spec.join != "eo":
        spawned.stdout, stdout = _output(job, user, descriptors, "o") or ("", stdout)
    if spec.join == "oe":
        spawned.stderr, stderr = spawned.stdout, stdout
    elif spec.join == "eo":
        spawned.stdout, stdout = spawned.stderr, stderr
    if job.preamble:
        with suppress(OSError):
            os.write(stdout, job.preamble)
    shell = spec.shell or user.shell
    folder = spec.directory or user.home
    environment = _environment(job, user, shell, folder)
    if job.script is None:
        arguments = _in_group(gid, [_program(spec.command[0], environment, folder), *spec.command[1:]])
        program = arguments[0]
    else:
        # As in PBS, a login shell reads the script's name from its input. That works in every kind of shell.
        program, arguments = shell, [f"-{os.path.basename(shell)}"]
        stdin, feed = os.pipe()
        descriptors.callback(os.close, stdin)
        with open(feed, "wb", buffering=0) as pipe:
            pipe.write(os.fsencode(f"exec {shlex.join(_in_group(gid, [job.record.files + SCRIPT_FILE]))}\n"))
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
        preexec_fn=_limiter(job),
    )


def _output(job: Job, user: User, descriptors: ExitStack, letter: Literal["o", "e"]) -> tuple[str, int] | None:
    spec, workdir, job_id = job.spec, job.launch.origin.workdir, job.record.job_id
    path = output_path(spec, workdir, job_id, letter)
    if path == os.devnull:
        return None
    path = os.path.join(user.home, path)
    if os.path.isdir(path):
        path = output_path(msgspec.structs.replace(spec, stdout=f"{path}/", stderr=f"{path}/"), workdir, job_id, letter)
    # A rerun adds to its output. O_NONBLOCK keeps a pipe with no reader from hanging us.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    descriptor = os.open(path, flags | os.O_TRUNC * (not job.launch.rerun), 0o666 & ~spec.umask)
    descriptors.callback(os.close, descriptor)
    os.set_blocking(descriptor, True)
    return path, descriptor


def _environment(job: Job, user: User, shell: str, folder: str) -> dict[str, str]:
    record, request, attempt = job.record, job.request, job.record.attempt
    first = request.chunks[0]
    threads = str(first.layout.get("ompthreads", first.needs.get("ncpus", 1)))
    environment: dict[str, str] = {"PATH": _PATH, "OMP_NUM_THREADS": threads} | _NODE_VARIABLES
    environment |= msgspec.json.decode(job.environment)
    for name in _MEMBER_VARIABLES:
        environment.pop(name, None)
    if attempt.index != WHOLE:
        ids = format_id(attempt.job, job.server, array=True), str(attempt.index), str(attempt.index)
        environment |= zip(_MEMBER_VARIABLES, ids, strict=True)
    return (
        environment
        | gpu_variables(record)
        | {
            "HOME": user.home,
            "USER": user.name,
            "LOGNAME": user.name,
            "SHELL": shell,
            "PWD": folder,
            "TMPDIR": record.tmpdir,
            "ENVIRONMENT": "BATCH",
            "NCPUS": threads,
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": record.job_id,
            "PBS_JOBCOOKIE": secrets.token_hex(16).upper(),
            "PBS_JOBNAME": job.spec.name,
            "PBS_JOBDIR": user.home,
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
    )


def gpu_variables(record: Record) -> dict[str, str]:
    if not record.node_gpus:
        return {}
    # The keeper may itself have been given only some of the machine's.
    names = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[i] if i < len(names) else str(i) for i in record.gpus)}


def _limiter(job: Job) -> Callable[[], None] | None:
    """Puts it under the limits that the kernel keeps. That slows a spawn, so only jobs with any get it."""
    request = job.request
    asked = {
        name: value for name in ("nice", *_LIMITS) if isinstance(value := request.resources.get(name), int) and value
    }

    def limit() -> None:
        if job.cgroup is not None:
            os.write(job.cgroup, b"0")
        for name, value in asked.items():
            if name == "nice":
                os.nice(value)
            else:
                hard = resource.getrlimit(_LIMITS[name])[1]
                most = value if hard == resource.RLIM_INFINITY else min(value, hard)
                # At the soft limit on cpu time comes SIGXCPU, which names the cause as SIGKILL would not.
                resource.setrlimit(_LIMITS[name], (most, most + (name == "pcput" and most != hard)))

    return limit if asked or job.cgroup is not None else None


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


def _in_group(gid: int, command: list[str]) -> list[str]:
    """Only sg lets a keeper that is not root change the group."""
    return command if gid == os.getgid() else ["/usr/bin/sg", group_name(gid), f"exec {shlex.join(command)}"]
