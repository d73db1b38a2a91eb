"""Starts a job's process as PBS would: its shell, environment, folder and output files. It runs as the job's owner."""

import errno
import os
import resource
import secrets
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

import msgspec

from batchbus.ids import WHOLE, format_id
from batchbus.model.request import Request
from batchbus_agent.keeper.core.events import NotStarted, Started, StartFailure
from batchbus_agent.keeper.core.instructions import Start
from batchbus_agent.keeper.core.record import Owner, Record
from batchbus_agent.keeper.files import NODE_FILE, SCRIPT_FILE
from batchbus_agent.keeper.output_files import open_streams
from batchbus_agent.keeper.subprocesses import cannot_fork
from batchbus_agent.keeper.tracking import tracked_as
from batchbus_agent.keeper.users import CannotStart

_LIMITS = {"pcput": resource.RLIMIT_CPU, "pvmem": resource.RLIMIT_AS, "file": resource.RLIMIT_FSIZE}
_PATH = "/usr/local/bin:/usr/bin:/bin"
_NODE_VARIABLES = {name: os.environ[name] for name in ("TZ",) if name in os.environ}
# A job that submits with -V must not hand these down to a job that is not in an array.
_MEMBER_VARIABLES = ("PBS_ARRAY_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID")
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_BROKEN_MOUNT = (errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ECONNABORTED, errno.EHOSTDOWN, errno.ETIMEDOUT)
_OUT_OF_RESOURCES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def spawn(task: Start, cgroup: int | None, commit: Callable[[], None], opened: list[int]) -> Started | NotStarted:
    """`commit` does not return if the start has been given up. The caller closes `opened`, as even that can hang."""
    try:
        return Started(task.attempt, _spawn(task, cgroup, commit, opened))
    except CannotStart as error:
        return NotStarted(task.attempt, "start_failed", str(error))
    except ValueError as error:
        return NotStarted(task.attempt, "not_started", str(error))
    except subprocess.SubprocessError:
        return NotStarted(
            task.attempt, "start_failed", "its nice, pcput, pvmem or file is beyond what this node allows"
        )
    except OSError as error:
        # A small pvmem can leave an exec no memory on any node.
        if error.errno in _OUT_OF_RESOURCES and not (error.filename and "pvmem" in task.job.request.resources):
            return NotStarted(task.attempt, "turned_away", cannot_fork(error))
        detail = f"{error.strerror}: {error.filename}" if error.filename else str(error)
        cause: StartFailure = "not_started" if error.errno == errno.E2BIG else "start_failed"
        return NotStarted(task.attempt, cause, detail, error.errno in _BROKEN_MOUNT)


def _spawn(task: Start, cgroup: int | None, commit: Callable[[], None], opened: list[int]) -> int:
    job, owner, record, spec = task.job, task.owner, task.record, task.job.spec
    stdin = stdout = stderr = os.open(os.devnull, os.O_RDWR)
    opened.append(stdin)
    if record.output:
        streams = open_streams(record.output, owner.home, record.rerun, opened)
        stdout, stderr = streams.get("o", stdout), streams.get("e", stderr)
    if job.preamble:
        with suppress(OSError):
            os.write(stdout, job.preamble)
    shell = spec.shell or owner.shell
    folder = spec.directory or owner.home
    environment = _environment(task, shell, folder)
    if job.script is None:
        arguments = _in_group(owner, [_program(spec.command[0], environment, folder), *spec.command[1:]])
        program = arguments[0]
    else:
        # As in PBS, a login shell reads the script's name from its input. That works in every kind of shell.
        program, arguments = shell, [f"-{os.path.basename(shell)}"]
        stdin, feed = os.pipe()
        opened.append(stdin)
        with open(feed, "wb", buffering=0) as pipe:
            pipe.write(os.fsencode(f"exec {shlex.join(_in_group(owner, [record.files + SCRIPT_FILE]))}\n"))
    try:
        # If either hangs, it should do so now, while it is still certain that the job has not run.
        os.chdir(folder)
        with suppress(OSError):
            opened.append(os.open(program, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
        os.umask(spec.umask)
        commit()
        with tracked_as(record.tracking_id):
            return _run(program, arguments, environment, (stdin, stdout, stderr), _limiter(job.request, cgroup))
    finally:
        os.umask(0)
        os.chdir("/")


def _run(
    program: str,
    arguments: list[str],
    environment: dict[str, str],
    streams: tuple[int, int, int],
    limit: Callable[[], None] | None,
) -> int:
    """In a session of its own. posix_spawn costs far less than Popen, but not every Python has its setsid."""
    if limit is None and "/" in program:
        actions = [(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(streams)]
        with suppress(NotImplementedError):
            return os.posix_spawn(
                program, arguments, environment, file_actions=actions, setsid=True, setsigdef=_IGNORED_BY_PYTHON
            )
    stdin, stdout, stderr = streams
    process = subprocess.Popen(
        arguments,
        executable=program,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=environment,
        start_new_session=True,
        preexec_fn=limit,
    )
    # It is reaped with the other children, and Popen must not.
    process.returncode = 0
    return process.pid


def _environment(task: Start, shell: str, folder: str) -> dict[str, str]:
    job, record, user, request, attempt = task.job, task.record, task.owner, task.job.request, task.attempt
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
            "PBS_NCPUS": str(sum(chunk.count * chunk.needs.get("ncpus", 0) for chunk in request.chunks)),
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


def _limiter(request: Request, cgroup: int | None) -> Callable[[], None] | None:
    """Puts it under the limits that the kernel keeps. That slows a spawn, so only jobs with any get it."""
    if not request.resources and cgroup is None:
        return None
    asked = {
        name: value for name in ("nice", *_LIMITS) if isinstance(value := request.resources.get(name), int) and value
    }

    def limit() -> None:
        if cgroup is not None:
            os.write(cgroup, b"0")
        for name, value in asked.items():
            if name == "nice":
                os.nice(value)
            else:
                hard = resource.getrlimit(_LIMITS[name])[1]
                most = value if hard == resource.RLIM_INFINITY else min(value, hard)
                # At the soft limit on cpu time comes SIGXCPU, which names the cause as SIGKILL would not.
                resource.setrlimit(_LIMITS[name], (most, most + 1 if name == "pcput" and most != hard else most))

    return limit if asked or cgroup is not None else None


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


def _in_group(owner: Owner, command: list[str]) -> list[str]:
    """Only sg lets a keeper that is not root change the group."""
    return command if owner.gid == os.getgid() else ["/usr/bin/sg", owner.group, f"exec {shlex.join(command)}"]
