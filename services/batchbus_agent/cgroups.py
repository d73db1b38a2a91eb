"""Control groups: a v2 group for each job where we have been given a subtree, and the limits that we are under."""

import math
import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import structlog

log = structlog.get_logger()
_CONTROLLERS = ("cpu", "memory")
# A group that hands controllers down can hold no process itself, so whatever is there moves to this child.
_SERVICES = "services"
_JOB = "batchbus-job."
_PERIOD = 100_000
_SYSTEMD_TIMEOUT = 5


class Cgroups:
    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self, tracking_id: int, cpus: int, memory: int) -> None:
        folder = self._folder(tracking_id)
        folder.mkdir(0o755, exist_ok=True)
        (folder / "cpu.max").write_text(f"{max(cpus, 1) * _PERIOD} {_PERIOD}")
        if memory:
            (folder / "memory.max").write_text(str(memory))
            # A kernel may have neither.
            for name, value in (("memory.oom.group", "1"), ("memory.swap.max", "0")):
                if (folder / name).exists():
                    (folder / name).write_text(value)

    def entrance(self, tracking_id: int) -> int:
        """A descriptor. A process joins the group by writing 0 to it."""
        return os.open(self._folder(tracking_id) / "cgroup.procs", os.O_WRONLY)

    def tracking_id_of(self, pid: int) -> int | None:
        with open(f"/proc/{pid}/cgroup") as file:
            path = next(line for line in file if line.startswith("0::"))
        number = path.partition(f"/{_JOB}")[2].partition("/")[0].strip()
        return int(number) if number.isdecimal() else None

    def kill(self, tracking_id: int) -> None:
        """All at once, which no fork can outrun. It needs Linux 5.14."""
        with suppress(OSError):
            (self._folder(tracking_id) / "cgroup.kill").write_text("1")

    def cput(self, tracking_id: int) -> float:
        return self._counts(tracking_id, "cpu.stat").get("usage_usec", 0) / 1e6

    def ran_out_of_memory(self, tracking_id: int) -> bool:
        """At its own limit, and not because the machine did."""
        events = self._counts(tracking_id, "memory.events")
        return bool(events.get("oom") and events.get("oom_kill"))

    def remove(self, tracking_id: int) -> bool:
        """False while a process in it is still dying."""
        for folder, _, _ in os.walk(self._folder(tracking_id), topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
        return not self._folder(tracking_id).exists()

    def _folder(self, tracking_id: int) -> Path:
        return self.root / f"{_JOB}{tracking_id}"

    def _counts(self, tracking_id: int, name: str) -> dict[str, int]:
        with suppress(OSError):
            lines = (self._folder(tracking_id) / name).read_text().splitlines()
            return {key: int(count) for key, count in map(str.split, lines)}
        return {}


def take_cgroups(named: str) -> Cgroups | None:
    """Of the folder that is named, or else of our own group if it is delegated to us."""
    try:
        root = Path(named) if named else _delegated()
        if root is None:
            return None
        if missing := set(_CONTROLLERS) - set((root / "cgroup.controllers").read_text().split()):
            raise OSError(f"{root} has no {' or '.join(sorted(missing))} controller")
        if (root / "cgroup.type").exists():  # The machine's own root has none, and may hold processes.
            (root / _SERVICES).mkdir(0o755, exist_ok=True)
            for pid in {*(root / "cgroup.procs").read_text().split(), str(os.getpid())}:
                with suppress(ProcessLookupError):
                    (root / _SERVICES / "cgroup.procs").write_text(pid)
        (root / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in _CONTROLLERS))
    except (OSError, subprocess.TimeoutExpired) as error:
        log.info("no cgroups: limits are kept by watching usage", why=str(error))
        return None
    return Cgroups(root)


def _delegated() -> Path | None:
    for mount, own, controllers in _memberships():
        if not controllers:
            own = own.parent if own.name == _SERVICES else own
            # A container is at the top of what it sees.
            if own == mount or _is_delegated_unit(own, mount):
                return own
    return None


def _is_delegated_unit(group: Path, mount: Path) -> bool:
    """systemd marks the group of a unit that has Delegate=yes. Before 251 it may not, and has to be asked."""
    if {"user.delegate", "trusted.delegate"} & set(os.listxattr(group)):
        return True
    if group.suffix not in (".service", ".scope"):
        return False
    manager = "--user" if any(parent.match("user@*.service") for parent in group.parents) else "--system"
    question = ["systemctl", manager, "show", "--property=Delegate,ControlGroup", "--", group.name]
    answer = subprocess.run(question, capture_output=True, text=True, timeout=_SYSTEMD_TIMEOUT).stdout
    return set(answer.splitlines()) == {"Delegate=yes", f"ControlGroup=/{group.relative_to(mount)}"}


def _memberships() -> Iterator[tuple[Path, Path, set[str]]]:
    """For each hierarchy: its mount point, our group's folder, and its v1 controllers."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if mount.fstype in ("cgroup", "cgroup2")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        controllers = set(names.split(",")) - {""}
        for mount in mounts:
            if (mount.fstype == "cgroup2") != bool(controllers) and controllers <= set(mount.opts.split(",")):
                own = Path(mount.mountpoint + path)
                # A container may be shown only its own group, under the name that the host has for it.
                yield Path(mount.mountpoint), own if own.exists() else Path(mount.mountpoint), controllers


def own_limits() -> tuple[float, float]:
    """The cpus and the bytes of memory that our groups allow, as in a container."""
    cpus = memory = math.inf
    for mount, own, _ in _memberships():
        for folder in (own, *own.parents):
            if folder.is_relative_to(mount):
                quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
                cpus = min(cpus, quota[0] / quota[1]) if len(quota) == 2 else cpus
                memory = min([memory, *_numbers(folder, "memory.max", "memory.limit_in_bytes")])
    return cpus, memory


def _numbers(folder: Path, *names: str) -> list[int]:
    """Without max and -1, which both mean no limit."""
    words = (word for name in names if (folder / name).exists() for word in (folder / name).read_text().split())
    return [int(word) for word in words if word.isdecimal()]
