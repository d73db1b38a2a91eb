import pytest

from tests.deploy.checker import Limits, Record

LIMITS = Limits(node_cpus=3, reserved_cpus=1, quotas={"ann": ("jobs", 2), "ben": ("ncpus", 3)})


def accepted(job, key=None, state="F", status=0):
    facts = {"job": job, "key": key or f"key-{job}"}
    return [
        {"event": "acknowledged"} | facts,
        {"event": "listed", "state": state, "status": status, "comment": ""} | facts,
    ]


def start(attempt, beside=(), **facts):
    """An attempt's name starts with its job's."""
    job = {"job": attempt[0], "key": f"key-{attempt[0]}", "user": "ann", "queue": "workq", "ncpus": 1}
    started = {"event": "started", "attempt": attempt, "nodes": ["n1"], "time": 99, "host": "h1"} | job | facts
    return [started, {"event": "saw", "alive": [attempt, *beside]}]


def finish(attempt, time=100):
    return [{"event": "finished", "attempt": attempt, "time": time}]


def reboot(host, time):
    return [{"event": "rebooted", "host": host, "from": time, "to": time + 0.1}]


def violations(*notes):
    return Record([note for some in notes for note in some], LIMITS).violations()


def test_a_good_record_passes_with_a_rerun_a_deletion_and_every_limit_reached():
    assert not violations(
        *(accepted("1"), accepted("2"), accepted("3", status=None), [{"event": "deleting", "job": "3"}]),
        *(start("1a"), start("1b"), start("2a", ["1b"]), start("4a", ["1b", "2a"], queue="R9")),
        *(start("5a", ["1b"], user="ben", ncpus=3, nodes=["n2"]), finish("1b"), finish("2a")),
    )


def test_a_job_may_run_again_if_its_node_died_as_it_finished():
    assert not violations(start("1a"), finish("1a"), start("1b"), reboot("h1", 100.2))


def test_a_job_may_run_again_if_a_second_node_of_it_died_and_not_if_another_did():
    known = start("2a", nodes=["n2"], host="h2"), start("3a", nodes=["n3"], host="h3")
    twice = start("1a", nodes=["n1", "n2"], ncpus=2), finish("1a"), start("1b", time=120)
    assert not violations(*known, *twice, reboot("h2", 110))
    assert violations(*known, *twice, reboot("h3", 110)) == ["started again after it had finished: 1"]


@pytest.mark.parametrize(
    ("expected", "notes"),
    [
        ("lost: 1", [accepted("1")[:1]]),
        ("lost for a time: 1", [[{"event": "refused", "job": "1", "cause": "Unknown Job Id"}]]),
        ("id given twice: 1", [accepted("1"), accepted("1", "other")[:1], start("1a"), finish("1a")]),
        ("admitted twice: key-1", [start("1a"), start("2a", key="key-1")]),
        ("never ended: 1", [accepted("1", state="R", status=None)]),
        ("ended without running to its end: 1", [accepted("1"), start("1a")]),
        ("ended without running to its end: 1", [accepted("1", status=1), start("1a"), finish("1a")]),
        ("two attempts alive at once: 1", [start("1a"), start("1b", ["1a"], nodes=["n2"])]),
        ("started again after it had finished: 1", [start("1a"), finish("1a"), start("1b")]),
        ("started again after it had finished: 1", [start("1a"), finish("1a"), start("1b"), reboot("h2", 100)]),
        ("started again after it had finished: 1", [start("1a"), finish("1a"), start("1b"), reboot("h1", 105)]),
        ("above the limit: quota of ann, 3 of 2", [start("1a"), start("2a"), start("3a", ["1a", "2a"])]),
        (
            "above the limit: quota of ben, 4",
            [start("1a", user="ben", ncpus=3), start("2a", ["1a"], user="ben", nodes=["n2"])],
        ),
        ("above the limit: node n1, 4 of 3", [start("1a", ncpus=2), start("2a", ["1a"], ncpus=2)]),
        (
            "above the limit: node n2, 4 of 3",
            [start("1a", nodes=["n2"], ncpus=3), start("2a", ["1a"], nodes=["n1", "n2"], ncpus=2)],
        ),
        ("above the limit: reservation R9, 2 of 1", [start("1a", queue="R9"), start("2a", ["1a"], queue="R9")]),
    ],
)
def test_each_kind_of_bad_record_fails(expected, notes):
    (found,) = violations(*notes)
    assert found.startswith(expected)
