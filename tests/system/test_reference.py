"""The references in docs/ say what the code does."""

import json
import re
import subprocess
from typing import get_args

import jsonschema
import msgspec
import pytest

from batchbus.messages import events
from batchbus.messages.verbs import VERBS
from batchbus.service.settings import ServiceSettings
from batchbus.state import cluster as cluster_state
from batchbus_agent.settings import AgentSettings
from batchbus_aggregator.settings import AggregatorSettings
from batchbus_cli.main import batchbus
from batchbus_router.settings import RouterSettings
from tests.cluster import BIN, ROOT

DOCS = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def test_the_asyncapi_file_is_current():
    made = subprocess.run([BIN / "batchbus", "api"], capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs/asyncapi.json").read_text() == made, "run: batchbus api > docs/asyncapi.json"


async def test_real_replies_meet_their_schemas(cluster):
    reference = json.loads((ROOT / "docs/asyncapi.json").read_text())
    job_id = cluster.shell("true", "-J", "1-2")
    requests = {"wait": {"ids": [job_id]}, "jobs": {"ids": [job_id], "finished": True, "full": True, "members": True}}
    requests |= {"explain": {"id": job_id}, "watch": {"ago": 60}, "preview": {"jobs": [{"script": ""}]}}
    requests |= {verb: {} for verb in ("table", "nodes", "status", "site", "usage", "history", "lml", "web")}
    async with cluster.client() as client:
        for verb, request in requests.items():
            reply = await client.request(verb, request, dict)
            for channel, kind, message in ((verb, "request", request), (f"{verb}-reply", "reply", reply)):
                payload = reference["channels"][channel]["messages"][kind]["payload"]
                jsonschema.Draft7Validator(payload | {"components": reference["components"]}).validate(message)


def test_every_verb_command_and_setting_is_in_the_docs():
    api, reference = DOCS[ROOT / "docs/api.md"], DOCS[ROOT / "docs/reference.md"]
    source = "".join(path.read_text() for part in ("shared", "services") for path in (ROOT / part).rglob("*.py"))
    assert [verb for verb in VERBS if f"`{verb}`" not in api] == []
    assert [name for name in batchbus.list_commands(None) if not re.search(f"`{name}[` ]", reference)] == []
    kinds = ServiceSettings, RouterSettings, AggregatorSettings, AgentSettings
    settings = {field.encode_name for kind in kinds for field in msgspec.structs.fields(kind)}
    assert [
        name for name in settings.union(re.findall(r"BATCHBUS_[A-Z_]+", source)) if f"`{name}`" not in reference
    ] == []


@pytest.mark.parametrize("page", DOCS, ids=lambda path: path.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", DOCS[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", DOCS.get(path, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_decision_has_a_fold():
    assert set(cluster_state._FOLDS) == set(get_args(events.Decision))
