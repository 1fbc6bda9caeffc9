import json
from pathlib import Path

import pytest

from tests.compatibility import recipes


@pytest.fixture(scope="session")
def stored_folder():
    """What `record.py` and `record_f64db5b.py` wrote when they ran those releases."""
    return Path(__file__).parent / "stored"


@pytest.fixture(scope="session")
def stored(stored_folder):
    return lambda name: json.loads((stored_folder / f"{name}.json").read_text())


@pytest.fixture(scope="session")
def recipe_model(tmp_path_factory):
    """The folder of the model that the release was given."""
    return recipes.write_model(tmp_path_factory.mktemp("recipe") / "tiny")
