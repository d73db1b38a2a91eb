"""An agent of other code upgrades its keeper, and the node's jobs do not notice."""

import shutil

from tests.cluster import ROOT, until

WAITS = "echo $$ > pid; until [ -e go ]; do sleep 0.02; done; exit 5"


def test_restarting_the_agent_on_new_code_upgrades_the_keeper_under_its_job(own_cluster, tmp_path):
    cluster, newer = own_cluster, tmp_path / "newer/batchbus_agent"
    job_id = cluster.shell(WAITS)
    until((cluster.work / "pid").exists)
    (keeper,) = cluster.keepers()
    shutil.copytree(ROOT / "services/batchbus_agent", newer)
    spawning = newer / "keeper/spawning.py"
    spawning.write_text(spawning.read_text().replace('"BATCH"', '"NEWER"'))
    cluster.stop_service("agent")
    cluster.serve("agent", BATCHBUS_NODE=cluster.nodes[0], PYTHONPATH=str(newer.parent))
    until(lambda: any(line["event"] == "upgraded" for line in cluster.log("../nodes/n1/keeper")))
    cluster.finished(cluster.shell("echo $ENVIRONMENT", "-o", "out"))
    assert (cluster.work / "out").read_text() == "NEWER\n" and cluster.keepers() == [keeper]
    (cluster.work / "go").touch()
    job = cluster.finished(job_id)
    assert (job["Exit_status"], job["run_count"]) == (5, 1)
    assert [line["event"] for line in cluster.log("../nodes/n1/keeper")].count("upgraded") == 1
