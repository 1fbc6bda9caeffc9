"""What drafts when no `--draft-head` is given: the head inside the checkpoint, or else a word on a published one."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import safetensors

from engine import Engine, Sampling, Speculation
from engine.cli import plan
from engine.config.settings import Settings
from engine.errors import SettingsError
from models.checkpoint import known_heads, loader
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import find_head
from models.checkpoint.load_config import LoadConfig
from tests.helpers import finish, quiet
from tests.in_process import buckets
from tests.models import test_hub
from tests.scoring_judges import MiniMaxDSpark
from tests.workers import worker_here

hub = test_hub.hub
WEIGHTS = "dspark/model-dspark-00001.safetensors"


@pytest.fixture
def bundled(checkpoint, tmp_path):
    model, original = checkpoint("llama")
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "dspark").mkdir()
    MiniMaxDSpark.write(model, folder / "dspark")
    return folder


@buckets(24)
def test_every_host_finds_the_checkpoints_head_and_the_text_is_unchanged(bundled, cache_dir):
    sampling = Sampling(temperature=5, seed=1, max_tokens=40, ignore_eos=True)  # The noise makes a random head right.
    with worker_here(bundled, cache_dir) as worker, Engine(bundled, cache_dir=cache_dir, peers=[worker]) as llm:
        assert "speculation mtp-ngram, DSpark head at boundaries 1,4" in llm._service.summary()
        llm._service._supervisor.scheduler.costs.link = 1.0
        plain, _ = finish(llm.complete("Hello " * 9, sampling, speculation="off"))
        for strategy in "auto", "mtp":
            tokens, timings = finish(llm.complete("Hello " * 9, sampling, speculation=strategy))
            assert tokens == plain
    assert timings.draft_n_accepted > 10


def test_a_stage_before_the_last_downloads_only_the_heads_first_matrix(hub, bundled, tmp_path):
    hub.folder = bundled
    head = find_head(Checkpoint("example/tiny", tmp_path), None, tmp_path)
    assert head.identity == find_head(Checkpoint(str(bundled), tmp_path), None, tmp_path).identity
    hub.sent.clear()
    loader.fetch(
        lambda weights: head.build_projection(weights, head.boundaries, range(2)), head.store, [LoadConfig()], quiet
    )
    with safetensors.safe_open(bundled / WEIGHTS, "np") as file:
        first = file.get_tensor("language_model.model.dspark.fc.weight")
    assert first.nbytes <= sum(size for name, size in hub.sent if name == WEIGHTS) < 2 * first.nbytes


def test_the_plan_counts_the_checkpoints_head(bundled, cache_dir):
    assert plan._open(Settings(model=bundled, cache_dir=cache_dir))[1].kind == "DSpark"


def test_a_copy_without_the_head_can_borrow_the_originals(bundled, checkpoint, tmp_path):
    copy = Checkpoint(str(checkpoint("llama")[1]), tmp_path)
    assert (
        find_head(copy, str(bundled), tmp_path).identity == find_head(copy, str(bundled / "dspark"), tmp_path).identity
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dspark_hybrid_context_fusion": True}, "dspark_hybrid_context_fusion is not supported"),
        ({"dspark_target_layer_ids": [0, 9]}, "must ascend from 0 to at most 4"),
        ({"dspark_markov_rank": 8}, "markov_w1.weight has shape"),
    ],
)
def test_a_head_that_no_one_asked_for_does_not_stop_a_start(bundled, tmp_path, caplog, changes, cause):
    fields = json.loads((bundled / "dspark/config.json").read_text())
    fields["text_config"] |= changes
    (bundled / "dspark/config.json").write_text(json.dumps(fields))
    assert find_head(Checkpoint(str(bundled), tmp_path), None, tmp_path) is None
    assert "going on without the draft head" in caplog.text
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("name", "location"),
    [
        ("unsloth/MiniMax-M2.5-GGUF:Q4_K_M", "thoughtworks/MiniMax-M2.5-Eagle3"),
        ("/models/minimax-m2.7", "nvidia/MiniMax-M2.7-DFlash"),
        ("my-package", "nvidia/MiniMax-M2.7-DFlash"),
        ("MiniMaxAI/MiniMax-M2", None),
        ("MiniMaxAI/MiniMax-M3", None),  # Of another shape.
    ],
)
def test_a_published_head_is_known_by_its_models_shape_and_version(name, location):
    known = known_heads.known_head(name, SimpleNamespace(num_hidden_layers=62, hidden_size=3072, vocab_size=200064))
    assert (known and known.location) == location


def test_a_start_with_no_head_names_the_published_one(checkpoint, cache_dir, monkeypatch, caplog):
    known = known_heads.KnownHead("Tiny", (4, 54, 300), "example/head", "DSpark", "MIT")
    monkeypatch.setattr(known_heads, "KNOWN_HEADS", [known])
    line = "Tiny has a published DSpark head: --draft-head example/head (licence: MIT)"
    caplog.set_level(logging.INFO, "engine")
    with pytest.raises(SettingsError, match="--draft-boundaries"):  # It ends the start before anything compiles.
        Engine(checkpoint("llama")[1], cache_dir=cache_dir, speculation=Speculation(draft_boundaries=(1, 2)))
    assert caplog.text.count(line) == 1
    with pytest.raises(SettingsError) as refusal:
        Engine(checkpoint("llama")[1], cache_dir=cache_dir, speculation=Speculation.mtp())
    assert line in str(refusal.value)
