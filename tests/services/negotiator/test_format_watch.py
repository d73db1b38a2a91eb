import pytest
from msgspec.structs import replace

from batchbus.messages.formats import FORMAT
from batchbus_negotiator import format_watch
from batchbus_negotiator.format_watch import SERVICES
from tests.pipeline import Pipeline

NEXT = FORMAT + 1


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(format_watch, "FORMAT", NEXT)
    return Pipeline(nodes=["n1:ncpus=1", "n2:ncpus=1"])


def pass_time(site, replicas, nodes):
    for _ in range(10):
        site.now += 10
        for service, format in replicas:
            site.negotiator.format_watch.hear(service, format, site.now)
        site.send_heartbeats([(n, replace(site.heartbeat_of(*site.nodes[n]), format=f)) for n, f in nodes.items()])
        site.round(check_silence=True)
    return site.state.format


def test_the_format_rises_only_once_every_replica_and_node_can_read_it(site):
    new = [(service, NEXT) for service in SERVICES]
    assert pass_time(site, [*new, ("aggregator", FORMAT)], {"n1": NEXT, "n2": NEXT}) == FORMAT
    assert pass_time(site, new, {"n1": NEXT, "n2": FORMAT}) == FORMAT
    assert pass_time(site, new, {"n1": NEXT, "n2": NEXT}) == NEXT


def test_a_service_that_is_not_heard_at_all_is_waited_for(site):
    assert pass_time(site, [(service, NEXT) for service in SERVICES[1:]], {"n1": NEXT, "n2": NEXT}) == FORMAT


def test_a_silent_node_is_waited_for_only_while_it_has_a_job_and_gets_none_until_it_is_upgraded(site):
    new, job = [(service, NEXT) for service in SERVICES], site.qsub()
    assert pass_time(site, new, {"n2": NEXT}) == FORMAT
    site.control("delete", job, force=True)
    assert pass_time(site, new, {"n2": NEXT}) == NEXT
    site.join("n1:ncpus=1")
    assert site.state.nodes["n1"].comments == [
        f"its batchbus reads only format {FORMAT}, and the cluster has {NEXT}: upgrade it"
    ]
