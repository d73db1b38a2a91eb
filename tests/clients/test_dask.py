"""dask-jobqueue's PBSCluster."""

DELETED = 91


def test_a_worker_in_a_job_computes_a_result(cluster, program):
    total, job_id = program("with_dask", "compute")
    job = cluster.finished(job_id)
    assert total == 328350
    assert (job["Job_Name"], job["Account_Name"], job["substate"]) == ("dask-worker", "physics", DELETED)
    assert (job["Resource_List"]["mem"].lower(), job["Resource_List"]["walltime"]) == ("954mb", "00:05:00")
    assert "Start worker at" in (cluster.work / "logs" / f"{job_id}.ER").read_text()


def test_scaling_down_deletes_one_job_and_closing_deletes_the_rest(cluster, program):
    # Each of the two nodes has room for one such worker, so two of the four jobs wait.
    seen = program("with_dask", "scale_down_and_close", "40GB")
    assert (len(seen["running"]), len(seen["queued"]), len(seen["after_scaling"])) == (2, 2, 3)
    assert set(seen["running"]) < set(seen["after_scaling"])
    assert [cluster.finished(job_id)["substate"] for job_id in seen["running"] + seen["queued"]] == [DELETED] * 4


def test_work_goes_on_when_a_workers_job_is_deleted(cluster, program):
    seen = program("with_dask", "lose_a_worker")
    total, survivor = seen["result"]
    assert total == 285 and survivor != seen["lost"]
    assert cluster.finished(survivor)["substate"] == DELETED
