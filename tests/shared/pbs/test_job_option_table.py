"""A job option is one row, and the typed structs agree with the rows."""

from batchbus.api import JobDetail, JobRequest, Options
from batchbus.model.job import Spec
from batchbus.pbs.job_option_table import FLAGS, JOB_OPTIONS, Flag, JobOption
from tests.cluster import ROOT

API_DOCS = (ROOT / "docs/api.md").read_text().partition("\n## A job\n")[2]
NOT_OPTIONS = {"script", "script_base64", "command", "index_suffix", "submit_arguments"}


def missing(option):
    field, found = option.field, []
    alterable = field in Options.__struct_fields__
    if option.alter != "never" and not alterable:
        found.append(f"add {field} to Options in messages/api/submission.py")
    if option.alter == "never" and alterable:
        found.append(f"move {field} from Options to JobRequest, or give its row an alter")
    if option.alter == "never" and not option.local and field not in JobRequest.__struct_fields__:
        found.append(f"add {field} to JobRequest in messages/api/submission.py")
    if (option.check or option.detail) and field not in Spec.__struct_fields__:
        found.append(f"add {field} to Spec in model/job.py")
    is_shown = option.attribute and not option.remark
    if (option.detail or is_shown) and field not in JobDetail.__struct_fields__:
        found.append(f"add {field} to JobDetail in messages/api/jobs.py")
    if not option.local and f"`{field}`" not in API_DOCS:
        found.append(f"add {field} to the table of a job's fields in docs/api.md")
    return found


def test_every_option_is_listed_wherever_it_must_be():
    found = [line for option in JOB_OPTIONS for line in missing(option)]
    assert not found, "\n".join(found)


def test_a_new_row_is_told_each_place_that_lacks_it():
    option = JobOption("unheard_of", Flag("-W unheard_of", "id"), check=str, alter="always", detail=True)
    places = ["submission.py", "model/job.py", "api/jobs.py", "docs/api.md"]
    assert all(line.endswith(place) for line, place in zip(missing(option), places, strict=True))


def test_every_field_of_a_request_has_a_row():
    assert set(JobRequest.__struct_fields__) - NOT_OPTIONS - {option.field for option in JOB_OPTIONS} == set()


def test_no_two_rows_share_a_field_or_a_flag():
    assert len({option.field for option in JOB_OPTIONS}) == len(JOB_OPTIONS)
    assert len(FLAGS) == sum(len(option.flags) for option in JOB_OPTIONS)
