"""What can be checked without running it."""

import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from batchbus_admin.access.home import CORE
from tests.cluster import BIN, ROOT

KUBERNETES = ("1.30", "1.36")
DOCUMENTS = [d for path in sorted(ROOT.glob("deploy/kubernetes/*")) for d in yaml.safe_load_all(path.read_text())]
OBJECTS = [item for document in DOCUMENTS for item in document.get("items", [document])]
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd-analyze")


@pytest.mark.parametrize("item", OBJECTS, ids=lambda item: f"{item['kind']}-{item['metadata']['name']}")
def test_a_kubernetes_object_fits_the_schema_which_allows_no_other_field(item):
    for version in KUBERNETES:
        kubernetes_validate.validate(item, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(item | {"spec": item["spec"] | {"replica": 1}}, KUBERNETES[-1], strict=True)


@pytest.mark.parametrize("service", CORE)
def test_a_core_service_has_replicas_and_only_its_own_secret(service):
    (spec,) = (item["spec"] for item in OBJECTS if (item["kind"], item["metadata"]["name"]) == ("Deployment", service))
    pod = spec["template"]["spec"]
    assert spec["replicas"] > 1 and spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]
    assert [container["command"] for container in pod["containers"]] == [["batchbus", "serve", service]]
    assert [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume] == [
        f"batchbus-{service}"
    ]


def complaints(folder, addition=""):
    """It wants the programs to exist, and exits 0 on a setting that it ignores."""
    for unit in ROOT.glob("deploy/systemd/*"):
        (folder / unit.name).write_text(unit.read_text().replace("/opt/batchbus/bin", str(BIN)) + addition)
    units = [str(unit).replace("@.", "@router.") for unit in folder.iterdir()]
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    return result.returncode, [line for line in result.stderr.splitlines() if "batchbus-" in line]


@needs_systemd
def test_systemd_finds_nothing_wrong_with_the_units(tmp_path):
    assert complaints(tmp_path) == (0, [])
    assert complaints(tmp_path, "NoSuchSetting=yes\n")[1]
