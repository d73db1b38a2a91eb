"""Snakemake's generic cluster executor, on qsub, qstat and qdel."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cluster import until

DELETED = 91
SUBMIT = "qsub -N {rule} -l select=1:ncpus={threads}:mem={resources.mem_mb}mb -j oe -o logs/ -v XDG_CACHE_HOME"


@pytest.fixture
def snakemake(launch, tmp_path):
    def snakemake(rules, seconds_between_checks=1, **options):
        (tmp_path / "Snakefile").write_text(rules)
        (tmp_path / "logs").mkdir()
        return launch(
            "snakemake",
            "--executor=cluster-generic",
            f"--cluster-generic-submit-cmd={SUBMIT}",
            f"--cluster-generic-status-cmd={Path(__file__).parent / 'programs/snakemake-status'}",
            "--cluster-generic-cancel-cmd=qdel",
            "--default-resources=mem_mb=500",
            "--jobs=2",
            f"--seconds-between-status-checks={seconds_between_checks}",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **options,
        )

    return snakemake


def test_one_rule_computes_from_the_result_of_another(cluster, snakemake):
    rules = """
rule product:
    input: "six"
    output: "product"
    threads: 2
    shell: "read six first < {input}; echo $((six * 7)) $first $PBS_JOBID > {output}"

rule six:
    output: "six"
    shell: "echo 6 $PBS_JOBID > {output}"
"""
    with snakemake(rules) as tool:
        log, _ = tool.communicate()
    assert tool.returncode == 0, log
    product, *ids = (cluster.work / "product").read_text().split()
    assert product == "42"
    jobs = [(job["Job_Name"], job["Resource_List"]["ncpus"], job["Exit_status"]) for job in map(cluster.job, ids)]
    assert jobs == [("six", 1, 0), ("product", 2, 0)]


def test_a_job_that_fails_fails_the_workflow(cluster, snakemake):
    with snakemake('rule broken:\n    output: "never"\n    shell: "exit 3"\n') as tool:
        log, _ = tool.communicate()
    assert tool.returncode == 1 and "Error in rule broken" in log, log
    (job_id,) = re.findall(r"with external jobid '(.+)'", log)
    assert cluster.job(job_id)["Exit_status"] == 1


def test_an_interrupt_deletes_the_running_job(cluster, snakemake):
    def allow_interrupts():
        """A shell starts background commands with SIGINT ignored, and pytest may be one."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    rules = 'rule endless:\n    output: "never"\n    shell: "echo $PBS_JOBID > id; mv id started; sleep 300"\n'
    started = cluster.work / "started"
    # Snakemake cancels no job whose status it is checking at that moment, so no check may fall in this test.
    with snakemake(rules, seconds_between_checks=600, preexec_fn=allow_interrupts) as tool:
        until(started.exists, seconds=60)
        tool.send_signal(signal.SIGINT)
        assert cluster.finished(started.read_text().strip())["substate"] == DELETED
