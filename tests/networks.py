"""Private networks, where this machine allows them."""

import pytest

from bench.serving.network import Network
from engine.errors import SettingsError


def network_or_skip(path, congestion=None):
    try:
        return Network(2, path, congestion)
    except SettingsError as error:
        pytest.skip(str(error))
