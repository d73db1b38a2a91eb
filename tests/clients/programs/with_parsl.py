"""What a user of parsl writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.providers import PBSProProvider
from parsl.providers.errors import SubmitException

from tests.cluster import until


def provider(**options):
    # A job does not inherit PATH, where parsl looks for its worker program.
    worker_init = f"export PATH={os.path.dirname(sys.executable)}:$PATH"
    return PBSProProvider(queue="workq", account="physics", walltime="00:05:00", worker_init=worker_init, **options)


@parsl.python_app
def sum_of_squares(count):
    import os

    return sum(number * number for number in range(count)), os.environ["PBS_JOBID"]


def compute():
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider())
    with parsl.load(parsl.Config(executors=[executor], strategy_period=0.2, usage_tracking=0)):
        return sum_of_squares(100).result()


def watch_blocks():
    """Asks the provider itself, as an executor asks it only once a minute."""
    pbs = provider()
    pbs.script_dir = os.getcwd()
    endless = f"touch {os.getcwd()}/$PBS_JOBID; sleep 300"
    ids = [pbs.submit(command, 1) for command in ("true", endless, endless, "false")]
    until(lambda: Path(ids[1]).exists() and Path(ids[2]).exists())
    pbs.scheduler_options = "#PBS -h"
    ids.append(pbs.submit("true", 1))
    pbs.scheduler_options = "#PBS -a 209901010000"
    ids.append(pbs.submit("true", 1))
    subprocess.run(["batchbus", "wait", ids[0], ids[3]], capture_output=True)

    def states():
        return [status.state.name for status in pbs.status(ids)]

    before = states()
    cancelled = pbs.cancel([ids[1], ids[4], ids[5]])
    subprocess.run(["batchbus", "wait", ids[1]], capture_output=True)
    return {"ids": ids, "before": before, "cancelled": cancelled, "after": states()}


def ask_for_an_unknown_resource():
    pbs = provider(select_options="nosuch=1")
    pbs.script_dir = os.getcwd()
    try:
        return pbs.submit("true", 1)
    except SubmitException as error:
        return error.stderr


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
