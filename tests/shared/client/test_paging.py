"""The requests that a long list or a long reply takes."""

from batchbus import limits
from batchbus.client.paging import Pager, in_parts

MANY = [str(number) for number in range(limits.IDS_PER_REQUEST + 1)]


def requests(verb, query, replies):
    pager, sent = Pager(verb, query), []
    for reply in replies:
        assert not pager.done
        sent.append((pager.verb, pager.query))
        pager.turn(reply.__getitem__)
    assert pager.done
    return sent


def test_each_part_of_a_long_list_is_paged_from_its_own_start():
    sent = requests("jobs", {"ids": MANY}, [{"next": [7, -1]}, {"next": None}, {"next": None}])
    assert [query for _, query in sent] == [
        {"ids": MANY[:-1]},
        {"ids": MANY[:-1], "after": [7, -1]},
        {"ids": MANY[-1:]},
    ]


def test_a_wait_keeps_to_the_jobs_that_there_were_when_it_began():
    sent = requests("wait", {}, [{"done": False, "through": 9}, {"done": True}])
    assert sent == [("wait", {}), ("wait", {"through": 9})]


def test_the_rest_of_an_lml_document_is_asked_of_the_replica_that_has_it():
    sent = requests("lml", {"packed": True}, [{"verb": "lml.ab", "next": {"offset": 5}}, {"next": None}])
    assert sent == [("lml", {"packed": True}), ("lml.ab", {"offset": 5})]


def test_a_list_of_nodes_is_cut_up_under_its_own_name():
    for verb, field in (("nodes", "names"), ("mark", "nodes")):
        assert [len(part[field]) for part in in_parts(verb, {field: MANY})] == [limits.IDS_PER_REQUEST, 1]
