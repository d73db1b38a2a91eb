import os

import pytest

from tests.deploy.images import why_not

os.environ["TESTCONTAINERS_RYUK_DISABLED"] = "true"  # It is an image that would have to be pulled.


def pytest_configure(config):
    config.addinivalue_line("markers", "containers: needs a container engine; make test-deploy runs these")


def pytest_runtest_setup(item):
    if item.get_closest_marker("containers") and (reason := why_not()):
        pytest.skip(reason)
