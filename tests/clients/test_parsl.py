"""parsl's PBSProProvider."""

DELETED = 91


def test_a_block_computes_a_result_and_is_deleted_at_the_end(cluster, program):
    total, job_id = program("with_parsl", "compute")
    job = cluster.finished(job_id)
    assert total == 328350
    assert (job["Account_Name"], job["Resource_List"]["walltime"], job["substate"]) == ("physics", "00:05:00", DELETED)


def test_several_blocks_are_watched_and_cancelled_at_once(cluster, program):
    seen = program("with_parsl", "watch_blocks")
    # The provider reads no exit status, so a block that failed is COMPLETED too.
    assert seen["before"] == ["COMPLETED", "RUNNING", "RUNNING", "COMPLETED", "HELD", "PENDING"]
    assert seen["cancelled"] == [True] * 3
    assert seen["after"] == ["COMPLETED", "COMPLETED", "RUNNING", "COMPLETED", "COMPLETED", "COMPLETED"]
    deleted = [cluster.job(job_id)["substate"] == DELETED for job_id in seen["ids"]]
    assert deleted == [False, True, False, False, True, True]


def test_a_refused_block_raises_an_error_with_the_reason(program):
    assert "nosuch" in program("with_parsl", "ask_for_an_unknown_resource")
