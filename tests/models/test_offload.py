"""`--cpu-experts`, and the reference as a card runs it."""

import functools

import numpy as np

from engine.stage.assignment import Assignment
from tests import writers
from tests.helpers import Stages, assert_matches, random_tokens


def test_a_gpu_stage_on_the_reference_with_experts_in_ram_and_a_wide_window(aligned, cache_dir, tmp_path, monkeypatch):
    """The CPU stands in for the card, with its layouts and its staged loading. Stage 0 chooses how many."""

    def as_gpu(machine):
        machine.selector.platform = "gpu"
        machine.settings = machine.settings.model_copy(update={"cpu_experts": "auto"})

    monkeypatch.setattr("tests.helpers.Assignment", functools.partial(Assignment, cpu_experts=2))
    monkeypatch.setattr("models.checkpoint.loader.STAGING", 1 << 16)
    path, values = writers.write_gguf(
        aligned("glm"), tmp_path, "glm", lambda name: "Q5_K" if "up_e" in name else "Q4_K"
    )
    stages, tokens = Stages(path, cache_dir, adapt=as_gpu, buckets=(8,), rows=256), random_tokens(130)
    assert (stages.stages[0].kernels.name, stages.stages[0].kernels.platform) == ("reference", "gpu")
    assert_matches(writers.oracle_of(values), tokens, *stages.top(tokens, [60, 3, 60, 7]), 1e-3)
    on_device = [leaf.shape[0] for leaf in stages.stages[0]._weights if leaf.dtype == np.uint32]
    assert max(on_device) == 4, "one layer's four experts"
