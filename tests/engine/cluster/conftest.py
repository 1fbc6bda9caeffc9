import logging
import re

import pytest

from tests.clusters import Cluster
from tests.helpers import served, wait_for
from tests.workers import fake_stages


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("llama")[1]


@pytest.fixture
def says(caplog, monkeypatch):
    """Waits until the engine in this process has logged a pattern. It must log no traceback."""
    for package in "engine", "transport":
        monkeypatch.setattr(logging.getLogger(package), "propagate", True)
        caplog.set_level(logging.INFO, package)
    yield lambda pattern: wait_for(lambda: re.search(pattern, caplog.text, re.MULTILINE))
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture(scope="module")
def expected(model, cache_dir):
    """What the fake model says in one stage, with no fault."""
    with fake_stages(), served(model, cache_dir, max_batch=2) as url:
        return Cluster(url, []).reply()[0]
