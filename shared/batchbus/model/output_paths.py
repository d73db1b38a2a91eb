"""Where a job's output goes."""

import os
import re
from typing import Literal

from batchbus.model.job import Spec

INDEX_MARK = "^array_index^"
RUNNING_SUFFIX = ".running"  # Of an output file, until its job has ended.


def output_path(spec: Spec, workdir: str, job_id: str, letter: Literal["o", "e"]) -> str:
    """Where PBS would put a job's stdout or stderr. A relative result starts from the owner's home."""
    path = spec.stdout if letter == "o" else spec.stderr
    if path == os.devnull:
        return path
    number, _, index = job_id.partition(".")[0].removesuffix("]").partition("[")
    index = index or (INDEX_MARK if spec.array else "")
    suffix = f"-{index}" if spec.array and spec.array.index_suffix else ""
    if not path:
        folder = "" if letter in spec.keep and "d" not in spec.keep else spec.directory or workdir
        return os.path.join(folder, f"{spec.name}.{letter}{number}" + (suffix or (f".{index}" if index else "")))
    if path.endswith("/"):
        path += f"{job_id}.{'OU' if letter == 'o' else 'ER'}"
    elif not path.startswith("/dev/"):
        path += suffix
    if "$" in path:
        known = {"JOBID": job_id, "JOBNAME": spec.name, "ARRAYID": index, "ARRAY_INDEX": index, "O_WORKDIR": workdir}
        names = "|".join(known)
        path = re.sub(rf"\$PBS_({names})|\$\{{PBS_({names})\}}", lambda match: known[match[1] or match[2]], path)
    return os.path.join(spec.directory or workdir, path.replace(INDEX_MARK, index) if index else path)


def members_share_output(spec: Spec) -> str | None:
    """A path that every member of an array would write to, if there is one."""
    for letter in ("o", "e") if spec.array else ():
        first, second = (output_path(spec, "", f"1[{index}]", letter) for index in (1, 2))
        if first == second and not first.startswith("/dev/") and spec.join[1:] != letter:
            return first
    return None
