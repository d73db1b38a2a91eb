"""A process that becomes a job's owner, and copies the job's output file to a channel.

It follows the file until its input ends, and then stops at the size that the file has.
"""

import os
import select
import stat
import sys
import time
import zlib
from contextlib import suppress

import msgspec

from batchbus.messages.api.base import Problem
from batchbus.messages.api.channel import CHUNK_BYTES
from batchbus.messages.api.logs import CHECKED_BYTES, LogPosition
from batchbus.messages.channel_grant import OutputFile
from batchbus.model.output_paths import RUNNING_SUFFIX, output_path
from batchbus.refusal import Code, Refused
from batchbus_agent.keeper.users import CannotStart, User, find_user

_POLL_SECONDS = 0.1
# After this, the user asks again, and the aggregator may know more.
_APPEAR_SECONDS = 3
# File times are coarse, and may be another host's. A running file is seldom left behind, so it gets the benefit.
_SKEW_SECONDS = 1
_POSITION_BYTES = 200


def main() -> None:
    output = msgspec.json.decode(sys.stdin.buffer.readline(), type=OutputFile)
    try:
        user = _become_owner(output)
        position = _read_position()
        _copy(_open_output(output, user), position, output.job_id)
    except BrokenPipeError:
        pass
    except OSError as error:
        where = error.filename or f"the output of job {output.job_id}"
        _fail(Refused(Code.NO_ACCESS, f"cannot read {where}: {error.strerror}"))
    except Refused as refused:
        _fail(refused)


def _fail(refused: Refused) -> None:
    sys.stderr.buffer.write(b"\n" + msgspec.json.encode(Problem.of(refused)))
    sys.exit(1)


def _become_owner(output: OutputFile) -> User:
    try:
        user = find_user(output.owner)
    except CannotStart as error:
        raise Refused(Code.BAD_USER, f"cannot read the output of job {output.job_id}: {error}") from None
    user.become()
    return user


def _read_position() -> LogPosition:
    try:
        return msgspec.json.decode(sys.stdin.buffer.readline(_POSITION_BYTES) or b"{}", type=LogPosition)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(Code.BAD_MESSAGE, f"bad position: {error}") from None


def _input_ends_within(seconds: float) -> bool:
    ready, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(ready) and not os.read(sys.stdin.fileno(), CHUNK_BYTES)


def _open_output(output: OutputFile, user: User) -> int:
    path = _final_path(output, user)
    deadline = time.monotonic() + _APPEAR_SECONDS
    while True:
        for name in _names_to_try(output, path):
            with suppress(FileNotFoundError):
                return _open_regular(name)
        if output.state == "failed_to_start":
            fix = f"batchbus explain {output.job_id} says why"
            raise Refused(Code.FINISHED, f"job {output.job_id} has no output, as it failed to start", fix)
        if output.state == "finished":
            fix = "-R removes it when the job succeeds" if output.letter in output.spec.remove else ""
            raise Refused(Code.FINISHED, f"the output of job {output.job_id} is gone: its node has no {path}", fix)
        if _input_ends_within(_POLL_SECONDS) or time.monotonic() > deadline:
            raise Refused(Code.PENDING, f"job {output.job_id} has no output yet")


def _final_path(output: OutputFile, user: User) -> str:
    path = os.path.join(user.home, output_path(output.spec, output.workdir, output.job_id, output.letter))
    if not os.path.isdir(path):
        return path
    in_folder = msgspec.structs.replace(output.spec, stdout=f"{path}/", stderr=f"{path}/")
    return output_path(in_folder, output.workdir, output.job_id, output.letter)


def _names_to_try(output: OutputFile, path: str) -> list[str]:
    """The likeliest first. Another job with the same path may have left either name, or be writing to it now."""
    if os.path.exists(path) and not os.path.isfile(path):
        return [path]
    running = path + RUNNING_SUFFIX
    names = [running, path] if output.state == "running" and "d" not in output.spec.keep else [path, running]
    earliest = {path: output.started, running: output.started - _SKEW_SECONDS}
    fresh = [name for name in names if _changed_since(name, earliest[name])]
    # Once the job has ended, an old time more likely means that the file system's clock is behind.
    return fresh + names if output.state == "finished" else fresh


def _changed_since(path: str, moment: float) -> bool:
    try:
        return os.stat(path).st_mtime >= moment
    except FileNotFoundError:
        return False


def _open_regular(path: str) -> int:
    """Opening a pipe or a device can itself have effects, so it is looked at before, and again once it is open."""
    _check_regular(path, os.stat(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    facts = os.fstat(descriptor)
    _check_regular(path, facts)
    # A job can name any path, but has only written to one that its owner may write to.
    if facts.st_uid != os.getuid() and not os.access(f"/proc/self/fd/{descriptor}", os.W_OK):
        raise Refused(Code.NO_ACCESS, f"{path} is not the job's output, as its owner cannot write to it")
    return descriptor


def _check_regular(path: str, facts: os.stat_result) -> None:
    if not stat.S_ISREG(facts.st_mode):
        raise Refused(Code.BAD_VALUE, f"{path} is not a regular file, so what went there cannot be shown")


def _copy(descriptor: int, position: LogPosition, job_id: str) -> None:
    offset, checksum = position.offset, position.checksum
    last_round = False
    while not last_round:
        has_more = os.fstat(descriptor).st_size > offset
        last_round = _input_ends_within(0 if has_more else _POLL_SECONDS)
        size = os.fstat(descriptor).st_size
        while True:
            # One read has both the new bytes and those that show them to follow on from what was sent.
            before = min(offset, CHECKED_BYTES)
            data = os.pread(descriptor, before + max(min(size - offset, CHUNK_BYTES), 0), offset - before)
            if len(data) < before or zlib.crc32(data[:before]) != checksum:
                raise Refused(Code.STALE, f"the output of job {job_id} has been replaced")
            if len(data) == before:
                break
            _send(data[before:])
            offset, checksum = offset + len(data) - before, zlib.crc32(data[-CHECKED_BYTES:])


def _send(data: bytes) -> None:
    """Unbuffered, so that nothing is left to flush into a channel that has gone."""
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


if __name__ == "__main__":
    main()
