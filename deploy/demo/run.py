"""A tour of batchbus: starts a cluster in a temporary folder, runs real scripts on it, and cleans up."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def run(command: str, status: int = 0) -> str:
    print(f"$ {command}", flush=True)
    result = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(result.stdout, end="", flush=True)
    if result.returncode != status:
        sys.exit(f"the demo failed: that exited with {result.returncode}, not {status}")
    return result.stdout.strip()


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
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="batchbus-demo-") as folder:
        os.environ["BATCHBUS_DIR"] = f"{folder}/cluster"
        os.environ["PATH"] = f"{Path(sys.executable).absolute().parent}:{os.environ['PATH']}"
        for file in (*HERE.glob("*.pbs"), HERE.parent / "site.toml"):
            shutil.copy(file, folder)
        os.chdir(folder)
        up = "batchbus up --site site.toml --node uv1:ncpus=256:mem=4tb"
        step("Start a cluster. Its node may declare more than this machine has")
        print(f"$ {up} &", flush=True)
        with subprocess.Popen(shlex.split(up), stdout=subprocess.PIPE, text=True) as cluster:
            try:
                assert cluster.stdout
                print(ready := cluster.stdout.readline(), end="")
                if not ready.startswith("ready"):
                    sys.exit("the demo failed: the cluster did not start")
                tour()
            finally:
                Path("go").touch()
                cluster.terminate()
    step(f"Stopped and cleaned up, after {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
