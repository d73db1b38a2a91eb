"""One-node jobs beside release 0.1.0, taking turns."""

import compileall
import tempfile
from statistics import median

from batchbus_admin.launcher.server_binary import find_server
from tests.benchmarks import jobs
from tests.benchmarks.figures import Row
from tests.released import install_release, why_not

RUNS = 5


def measure():
    if reason := why_not():
        yield Row("release 0.1.0", None, "", against=reason)
        return
    with tempfile.TemporaryDirectory() as folder:
        released = install_release(folder) | {"BATCHBUS_NATS_SERVER": find_server()}
        compileall.compile_dir(folder, quiet=1)
        for kind in ("commands", "with output", "scripts"):
            runs = [(jobs.rate(jobs.KINDS[kind]), jobs.rate(jobs.KINDS[kind], **released)) for _ in range(RUNS)]
            ours, theirs = map(median, zip(*runs, strict=True))
            yield Row(f"one-node jobs: {kind}", ours, "a second")
            yield Row("  release 0.1.0", theirs, "a second", ours / theirs, "its figure (target 0.9x)")
