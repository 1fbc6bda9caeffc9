"""`engine.train_mtp` as users run it."""

import json
import shutil
import signal

import numpy as np
import pytest

from engine import Engine, ModelError, Sampling, Speculation
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import TrainedHead
from tests import tiny
from tests.helpers import Process, finish, run_module

LETTERS = b":abcdefghijklmnopqrstuvwxyza"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cache_dir):
    """A MiniMax that repeats the alphabet, and a head trained for it through a worker, with an interrupt on the way."""
    folder, out = tmp_path_factory.mktemp("minimax"), tmp_path_factory.mktemp("head")
    tiny.save(tiny.successor_model({LETTERS[n]: LETTERS[n + 1] for n in range(len(LETTERS) - 1)}, "minimax"), folder)
    common = "--model", folder, "--cache-dir", cache_dir
    with Process(*common, "--listen", "127.0.0.1:0") as worker:
        (data := out / "prompts.txt").write_text("long " * 200 + "\none\ntwo")
        arguments = *common, "--out", out, "--data", data, "--max-batch", 3, "--peers", worker.says(r"on (\S+),")[1]
        with Process(*arguments, "--minutes", 0.02, module="engine.train_mtp") as first:
            assert first.ended() == 0, first.log
            assert "prompts left out: 1; the first because of messages: this model's maximum" in "".join(first.log)
    # As if a long run had done all its gathering, so that the interrupts below fall in its training.
    journal = json.loads((out / "training/journal.json").read_text())
    (out / "training/journal.json").write_text(json.dumps(journal | {"gathering_seconds": 300, "teaching_seconds": 0}))
    steps = []
    for _ in range(2):
        with Process(*arguments, "--minutes", 10, module="engine.train_mtp") as run:
            steps.append(int(run.says(r"step (\d+): held-out")[1]))
            run.says("training: step")
            run.popen.send_signal(signal.SIGINT)
            steps.append(int(run.says(r"step (\d+): held-out")[1]))
            assert (run.ended(), run.log[-1]) == (130, "interrupted; the same command resumes\n")
    assert steps[0] < steps[1] == steps[2] < steps[3]
    return folder, out


def test_a_trained_head_saves_trips_and_changes_nothing(trained, cache_dir):
    folder, out = trained
    assert min(json.loads((out / "head.json").read_text())["agreement"]) > 0.9
    with Engine(
        folder, cache_dir=cache_dir, local_stages=2, speculation=Speculation.mtp(out, fixed_window=True)
    ) as llm:
        tokens, timings = finish(llm.complete(":", Sampling(temperature=0, max_tokens=26)))
    assert bytes(tokens) == LETTERS[1:-1]
    assert timings.round_trips <= 9


def test_a_head_for_another_model_is_refused(trained, checkpoint, cache_dir):
    with pytest.raises(ModelError, match="was trained for"):
        Engine(checkpoint("minimax")[1], cache_dir=cache_dir, speculation=Speculation.mtp(trained[1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "head.json").write_text('{"format": 2}'), "needs a newer Farstage"),
        (lambda out: (out / "head.json").write_text("{"), "is not valid JSON"),
        (lambda out: shutil.rmtree(next(out.glob("weights-*"))), "missing or damaged"),
    ],
)
def test_a_damaged_head_is_named(trained, tmp_path, damage, message):
    damage(out := shutil.copytree(trained[1], tmp_path / "head"))
    with pytest.raises(ModelError, match=message):
        TrainedHead(out, Checkpoint(str(trained[0]), tmp_path)).tensors()


def test_tuning_glms_own_head_leaves_its_experts_as_they_were(checkpoint, cache_dir, tmp_path):
    folder = checkpoint("glm")[1]
    arguments = "--model", folder, "--cache-dir", cache_dir, "--out", tmp_path, "--max-batch", 8
    done = run_module("engine.train_mtp", *arguments, "--minutes", 0.02)
    assert done.returncode == 0, done.stderr
    assert "tuning the head" in done.stderr
    trunk = Checkpoint(str(folder), tmp_path)
    tuned = TrainedHead(tmp_path, trunk).tensors()
    for name, frozen in ("mlp.experts.2.up_proj.weight", True), ("eh_proj.weight", False), ("mlp.gate.weight", False):
        assert np.array_equal(tuned[name], trunk.tensors.values(f"model.layers.{tiny.LAYERS}.{name}")) == frozen
    with Engine(folder, cache_dir=cache_dir, speculation=Speculation.mtp(tmp_path, fixed_window=True)) as llm:
        assert finish(llm.complete("Hello", Sampling(max_tokens=9, ignore_eos=True)))[1].draft_n > 0
