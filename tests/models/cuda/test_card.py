"""What `bench.gpu` needs on a card, and a miniature run would not show."""

import gc
import json

import jax
import pytest

from bench.card.report import Report
from bench.card.scale import MINIATURE
from bench.card.serving import served
from bench.card.suite import Suite
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.hardware.machine import Machine


def test_serving_leaves_nothing_on_the_device(cache_dir):
    settings = HostSettings(device="cpu", cache_dir=cache_dir)
    gc.collect()
    before = len(jax.live_arrays())
    with served(Machine(settings), MINIATURE) as server:
        assert server.check()["speculative_equals_plain"]
    gc.collect()
    assert len(jax.live_arrays()) <= before


def test_the_result_file_says_why_the_kernels_were_not_built(cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    report = Report(tmp_path, seconds=1000)
    with pytest.raises(SettingsError, match="was not found"):
        Suite(HostSettings(device="cuda-emulator", cache_dir=cache_dir), report)
    (failure,) = json.loads(report.path.read_text())["failures"]
    assert "absent++ was not found" in failure
