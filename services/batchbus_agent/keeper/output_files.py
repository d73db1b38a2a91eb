"""A job's output files: written to NAME.running, and given their names at its end. It runs as the job's owner."""

import os
import stat
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from batchbus.model.job import Spec
from batchbus.model.output_paths import RUNNING_SUFFIX, output_path
from batchbus_agent.keeper.core.instructions import Deliver
from batchbus_agent.keeper.core.record import Output

Letter = Literal["o", "e"]
# O_NONBLOCK keeps a pipe with no reader from hanging us.
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK


class _Stream(Struct):
    path: str
    shared: bool  # By the members of an array.
    in_place: bool

    @property
    def running(self) -> str:
        return self.path + RUNNING_SUFFIX


def open_streams(output: Output, home: str, rerun: bool, opened: list[int]) -> dict[Letter, int]:
    """The descriptors for stdout and stderr, but for one that is thrown away. Each is added to `opened`."""
    descriptors: dict[Letter, int] = {}
    for letter, stream in _streams(output, home).items():
        descriptors[letter] = _begin(stream, output.spec.umask, rerun)
        opened.append(descriptors[letter])
        os.set_blocking(descriptors[letter], True)
    targets = _targets(output.spec)
    return {letter: descriptors[target] for letter, target in targets.items() if target in descriptors}


def deliver(task: Deliver, home: str) -> None:
    """Each stream gets as far as it can."""
    spec, streams = task.output.spec, _streams(task.output, home)
    targets = _targets(spec)
    for letter, stream in streams.items():
        text = task.stdout if targets["o"] == letter else b""
        text += task.stderr if targets["e"] == letter else b""
        with suppress(OSError):
            if task.create:
                os.close(_begin(stream, spec.umask, task.rerun))
        with suppress(OSError):
            if text:
                _append(stream.running if _is_running(stream) else stream.path, text)
    removed = {target for letter, target in targets.items() if task.remove and letter in spec.remove}
    for letter, stream in streams.items():
        with suppress(OSError):
            if letter in removed and not stream.shared:
                _remove(stream)
            elif task.rename and _is_running(stream):
                _give_name(stream)


def _targets(spec: Spec) -> dict[Letter, Letter]:
    """The file that each stream goes to."""
    return {"e": "o" if spec.join == "oe" else "e", "o": "e" if spec.join == "eo" else "o"}


def _streams(output: Output, home: str) -> dict[Letter, _Stream]:
    streams = {}
    for letter in dict.fromkeys(_targets(output.spec).values()):
        spec = output.spec
        path = output_path(spec, output.workdir, output.job_id, letter)
        if path == os.devnull:
            continue
        path = os.path.join(home, path)
        if (spec.stdout if letter == "o" else spec.stderr) and os.path.isdir(path):
            spec = replace(spec, stdout=f"{path}/", stderr=f"{path}/")
            path = output_path(spec, output.workdir, output.job_id, letter)
        shared = bool(spec.array) and output_path(spec, "", "1[1]", letter) == output_path(spec, "", "1[2]", letter)
        streams[letter] = _Stream(path, shared, in_place=shared or "d" in spec.keep)
    return streams


def _begin(stream: _Stream, umask: int, rerun: bool) -> int:
    flags, mode = _APPEND | os.O_CREAT, 0o666 & ~umask
    if not rerun and not stream.shared:
        flags |= os.O_TRUNC
    if not stream.in_place:
        # The folder may take no new file, or the name may be too long with its suffix.
        with suppress(OSError):
            if _move_aside(stream, rerun):
                return os.open(stream.running, flags | os.O_NOFOLLOW, mode)
    return os.open(stream.path, flags, mode)


def _move_aside(stream: _Stream, rerun: bool) -> bool:
    """Leaves nothing under the final name, which would look like the job's end. False if what is there must stay."""
    try:
        facts = os.lstat(stream.path)
    except FileNotFoundError:
        return True
    # A link or a device leads somewhere that a new file would not.
    if not stat.S_ISREG(facts.st_mode) or facts.st_nlink > 1 or not os.access(stream.path, os.W_OK):
        return False
    if rerun and _is_running(stream):
        os.unlink(stream.path)
    else:
        # So the file keeps its owner and its permissions, and for a rerun what the earlier attempt wrote.
        os.rename(stream.path, stream.running)
    return True


def _is_running(stream: _Stream) -> bool:
    """Whether it was written under the temporary name."""
    with suppress(OSError):
        regular = not stream.in_place and stat.S_ISREG(os.lstat(stream.running).st_mode)
        return regular and os.access(stream.running, os.W_OK)
    return False


def _give_name(stream: _Stream) -> None:
    if not os.path.lexists(stream.path):
        os.rename(stream.running, stream.path)
        return
    # The job has written a file of that name by itself, and a rename would destroy it.
    with open(stream.running, "rb") as file:
        while piece := file.read(1 << 20):
            _append(stream.path, piece)
    os.unlink(stream.running)


def _remove(stream: _Stream) -> None:
    if _is_running(stream):
        os.unlink(stream.running)
    elif os.path.isfile(stream.path):
        os.unlink(stream.path)


def _append(path: str, text: bytes) -> None:
    with open(os.open(path, _APPEND), "ab") as file:
        file.write(text)
