"""A tour of batchbus: starts a cluster in a temporary folder, runs real scripts on it, and cleans up."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
NOTE_SECONDS = 5
START_SECONDS = 600  # The first start may have to fetch nats-server.
COMMAND_SECONDS = 60
STOP_SECONDS = 30


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def fail(why: str) -> NoReturn:
    """Shows the logs first, as they go with the temporary folder."""
    for log in sorted(Path("cluster").rglob("*.log")):
        last_lines = log.read_text(errors="replace").splitlines()[-5:]
        print(f"-- the end of {log}", *last_lines, sep="\n", file=sys.stderr)
    sys.exit(f"the demo failed: {why}")


def wait_for(what: str, work: Callable[[], str], seconds: float) -> str:
    """Gives what `work` does. Meanwhile it says what it waits for, and in the end it gives up."""
    results: list[str] = []
    worker = threading.Thread(target=lambda: results.append(work()), daemon=True)
    deadline = time.monotonic() + seconds
    worker.start()
    worker.join(NOTE_SECONDS)
    while not results:
        if time.monotonic() > deadline:
            fail(f"it waited {seconds:g} s for {what}")
        print(f"still waiting for {what}", file=sys.stderr, flush=True)
        worker.join(NOTE_SECONDS)
    return results[0]


@contextmanager
def started(command: list[str], stderr: int | None = None) -> Iterator[subprocess.Popen[str]]:
    """In a process group of its own, which is stopped on the way out."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, text=True, start_new_session=True
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            stop(process)


def stop(process: subprocess.Popen[str]) -> None:
    # The cluster stops its own children, in order. A shell does not, so its group is killed after it.
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"it did not stop in {STOP_SECONDS} s, and is killed", file=sys.stderr, flush=True)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(command: str, status: int = 0) -> str:
    print(f"$ {command}", flush=True)
    with started(["sh", "-c", command], stderr=subprocess.STDOUT) as process:
        printed = wait_for(f'"{command}"', lambda: process.communicate()[0], COMMAND_SECONDS)
    print(printed, end="", flush=True)
    if process.returncode != status:
        fail(f"that exited with {process.returncode}, not {status}")
    return printed.strip()


def tour() -> None:
    step("A site rule classes the jobs of queue uv as small or large")
    small, large = run("qsub small.pbs"), run("qsub large.pbs")
    run(f"qstat -x -f {small} {large} | grep -E 'Job Id|Resource_List.(ncpus|mem|uvsize)'")
    run(f"batchbus wait {small} {large}")

    step("The planner rounds 1000mb up to a multiple of 256mb")
    first = run("qsub -l select=1:ncpus=2:mem=1000mb until-told.pbs")
    run(f"qstat -f {first} | grep -E 'Resource_List.(select|mem)'")

    step("The quota is one running job a user, so the next one waits, and says why")
    second = run("qsub -N second small.pbs")
    run("qstat")
    run(f"qstat -f -w {second} | grep 'comment.*quota'")

    step("The cluster as LML, for LLview")
    run("batchbus lml | head -n 24")

    step("The first job ends, and the second runs")
    run(f"touch go && batchbus wait {first} {second} && qstat -x")

    step("A bad request is refused, with its line, its cause and the fix")
    run("qsub mistake.pbs", status=166)

    step("The jobs' output is where PBS would put it")
    run("tail *.o[0-9]*")


def main() -> None:
    began = time.monotonic()
    # The cluster has a session of its own, so it is told of these by the clean-up below.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("the demo was interrupted"))
    with tempfile.TemporaryDirectory(prefix="batchbus-demo-") as folder:
        os.environ["BATCHBUS_DIR"] = f"{folder}/cluster"
        os.environ["PATH"] = f"{Path(sys.executable).absolute().parent}:{os.environ['PATH']}"
        for file in (*HERE.glob("*.pbs"), HERE.parent / "site.toml"):
            shutil.copy(file, folder)
        os.chdir(folder)
        up = "batchbus up --site site.toml --node uv1:ncpus=256:mem=4tb"
        step("Start a cluster. Its node may declare more than this machine has")
        print(f"$ {up} &", flush=True)
        with started(shlex.split(up)) as cluster:
            try:
                assert cluster.stdout
                ready = wait_for("the cluster to start", cluster.stdout.readline, START_SECONDS)
                print(ready, end="")
                if not ready.startswith("ready"):
                    fail("the cluster did not start")
                tour()
            finally:
                Path("go").touch()
    step(f"Stopped and cleaned up, after {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
