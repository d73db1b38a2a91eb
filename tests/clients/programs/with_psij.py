"""What a user of PSI/J writes."""

import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.pbs_base import PBSExecutorConfig

from tests.cluster import until

config = PBSExecutorConfig(work_directory=Path.cwd(), queue_polling_interval=0.2, initial_queue_polling_delay=0)
executor = JobExecutor.get_instance("pbs", config=config)


def submit(line, **attributes):
    spec = JobSpec(
        executable="/bin/sh",
        arguments=["-c", line],
        directory=Path.cwd(),
        resources=ResourceSpecV1(node_count=2, processes_per_node=2, memory=1 << 30),
        attributes=JobAttributes(duration=timedelta(minutes=5), queue_name="workq", account="physics", **attributes),
    )
    job = Job(spec)
    executor.submit(job)
    return job


def submit_for_later():
    return submit("true", custom_attributes={"pbs.a": "209901010000"})


def outcome(job):
    status = job.wait()
    return {"id": job.native_id, "state": str(status.state), "exit_code": status.exit_code}


def run(*lines):
    return [outcome(job) for job in [submit(line) for line in lines]]


def cancel_running():
    job = submit("touch started; sleep 300")
    until(Path("started").exists)
    job.wait(target_states=[JobState.ACTIVE])
    job.cancel()
    return outcome(job)


def cancel_waiting():
    job = submit_for_later()
    job.cancel()
    return outcome(job)


def list_jobs():
    return {"submitted": [submit_for_later().native_id for _ in range(2)], "listed": executor.list()}


def parse_list(user):
    submitted = [submit_for_later().native_id for _ in range(2)]
    table = subprocess.check_output(["qstat", "-u", user], text=True)
    return {"submitted": submitted, "listed": executor.parse_list_output(table)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
