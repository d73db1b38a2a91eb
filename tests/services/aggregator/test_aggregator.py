import msgspec
import pytest

from batchbus import JobRequest, limits
from tests.pipeline import Pipeline


@pytest.mark.parametrize("by_id", [False, True])
def test_pages_stay_under_the_limit_and_list_every_job_once(by_id):
    site = Pipeline()
    before, array, after = site.qsub(), site.qsub("-J", "1-4000"), site.qsub()
    query = {"ids": [str(before), "99", f"{array}[]", str(after)]} if by_id else {}
    pages = [site.page(members=True, full=True, **query)]
    while pages[-1].next:
        pages.append(site.page(members=True, full=True, after=pages[-1].next, **query))
    assert len(pages) > 1 and all(len(msgspec.json.encode(page)) <= limits.REPLY_BYTES for page in pages)
    ids = [job.id.partition(".")[0] for page in pages for job in page.jobs]
    assert ids == ["1", "2[]", *(f"2[{index}]" for index in range(1, 4001)), "3"]
    assert sum(len(page.refusals) for page in pages) == by_id


def test_another_user_sees_a_job_but_not_its_command_or_environment():
    site = Pipeline()
    site.submit([JobRequest(command=["login", "hunter2"], variables={"TOKEN": "hunter2"}, submit_arguments="hunter2")])
    assert "hunter2" in repr(site.page("alice", full=True))
    assert "hunter2" not in repr(site.page("bob", full=True)) + site.lml()
