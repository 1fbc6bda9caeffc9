"""`engine.train_mtp` as users run it."""

import itertools
import json
import re
import shutil
import signal
import stat
from types import SimpleNamespace

import numpy as np
import pytest

from engine import Engine, ModelError, Sampling, SettingsError, Speculation
from engine.cli import train_mtp
from engine.training.folder import open_run_folder
from engine.training.run import WARM_UP_STEPS
from engine.training.student import Student
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Folder
from models.checkpoint.heads import TrainedHead, find_head
from tests import judges, tiny
from tests.helpers import Stages, chain, finish
from tests.in_process import buckets, run_main
from tests.workers import worker_here

LETTERS = b":abcdefghijklmnopqrstuvwxyza"
INTERRUPTED_STEP = WARM_UP_STEPS // 2  # No run ends within its warm-up, however slow the machine.


@pytest.fixture(scope="module", autouse=True)
def two_buckets():
    with buckets(8):
        yield


@pytest.fixture(scope="module")
def training(tmp_path_factory, cache_dir):
    """A MiniMax that repeats the alphabet, and the two halves of a run that trains a head for it through a worker."""
    folder, out = tmp_path_factory.mktemp("minimax"), tmp_path_factory.mktemp("head")
    tiny.save(tiny.successor_model(dict(itertools.pairwise(LETTERS)), "minimax"), folder)
    data = tmp_path_factory.mktemp("data") / "prompts.txt"
    data.write_text("long " * 200 + "\none\ntwo")
    real_step, steps = Student.step, itertools.count(1)

    def step(*arguments):
        if next(steps) == INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGINT)
        return real_step(*arguments)

    with worker_here(folder, cache_dir) as worker, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Student, "step", step)
        patch.setattr("engine.progress.LOG_SECONDS", 0)
        command = train_mtp.main, "--model", folder, "--cache-dir", cache_dir, "--out", out, "--data", data
        flags = "--max-batch", 3, "--peers", worker, "--minutes", 0.02
        interrupted = run_main(*command, *flags)
        resumed = run_main(*command, *flags)
    assert resumed.returncode == 0, resumed.stderr
    return SimpleNamespace(model=folder, out=out, interrupted=interrupted, resumed=resumed)


def saved_steps(run):
    return [int(step) for step in re.findall(r"step (\d+): held-out", run.stderr)]


def test_an_interrupted_run_saves_its_step_and_the_same_command_resumes(training):
    assert training.interrupted.returncode == 130
    assert training.interrupted.stderr.endswith("interrupted; the same command resumes\n")
    assert saved_steps(training.interrupted) == [0, INTERRUPTED_STEP]
    first, last = saved_steps(training.resumed)
    assert first == INTERRUPTED_STEP < last
    assert "gathering" not in training.resumed.stderr


def test_a_run_tells_its_progress_and_the_prompts_that_it_left_out(training):
    assert "training: step" in training.interrupted.stderr
    assert "prompts left out: 1; the first because of messages: this model's maximum" in training.interrupted.stderr


def test_the_heads_folder_holds_no_prompts_and_the_runs_is_its_owners_alone(training):
    assert sorted(path.name.partition("-")[0] for path in training.out.iterdir()) == ["head.json", "weights"]
    private = training.out.with_name(f"{training.out.name}.training")
    assert (private / "train" / "tokens").is_dir()
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


def test_a_run_inside_a_heads_folder_is_warned_of_and_then_moved_out(training, tmp_path, caplog):
    out = shutil.copytree(training.out, tmp_path / "head")
    shutil.copytree(f"{training.out}.training", out / "training").chmod(0o755)
    find_head(Checkpoint(str(training.model), tmp_path), str(out), tmp_path)
    assert "holds the prompts that the head was trained on" in caplog.text
    private = open_run_folder(out)
    assert (private, stat.S_IMODE(private.stat().st_mode)) == (tmp_path / "head.training", 0o700)
    assert ((private / "journal.json").exists(), (out / "training").exists()) == (True, False)


def test_a_new_head_does_not_learn_from_the_prompts_of_a_deleted_one(tmp_path):
    (open_run_folder(tmp_path / "head") / "journal.json").touch()
    (tmp_path / "head").rmdir()
    with pytest.raises(SettingsError, match=r"head\.training still holds its run; delete that too"):
        open_run_folder(tmp_path / "head")


def test_a_trained_head_saves_trips_and_changes_nothing(training, cache_dir):
    assert min(json.loads((training.out / "head.json").read_text())["agreement"]) > 0.9
    speculation = Speculation.mtp(training.out, fixed_window=True)
    with Engine(training.model, cache_dir=cache_dir, local_stages=2, speculation=speculation) as llm:
        tokens, timings = finish(llm.complete(":", Sampling(temperature=0, max_tokens=26)))
    assert bytes(tokens) == LETTERS[1:-1]
    assert timings.round_trips <= 9


def test_a_head_for_another_model_is_refused(training, checkpoint, cache_dir):
    with pytest.raises(ModelError, match="was trained for"):
        Engine(checkpoint("minimax")[1], cache_dir=cache_dir, speculation=Speculation.mtp(training.out))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: (out / "head.json").write_text('{"format": 2}'), "needs a newer Farstage"),
        (lambda out: (out / "head.json").write_text("{"), "is not valid JSON"),
        (lambda out: shutil.rmtree(next(out.glob("weights-*"))), "missing or damaged"),
    ],
)
def test_a_damaged_head_is_named(training, tmp_path, damage, message):
    damage(out := shutil.copytree(training.out, tmp_path / "head"))
    with pytest.raises(ModelError, match=message):
        TrainedHead(Folder(out), Checkpoint(str(training.model), tmp_path)).tensors()


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
@pytest.mark.parametrize("held", ["head.json", "config.json", "model.safetensors"])
def test_a_folder_with_a_model_or_a_finished_head_is_left_alone(training, tmp_path, kind, held):
    (tmp_path / held).write_text("{}")
    (tmp_path / "training").mkdir()  # Another program's.
    done = run_main(train_mtp.main, "--model", training.model, "--out", tmp_path, "--kind", kind)
    assert "holds a model or a finished head" in done.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted([held, "training"])


@pytest.mark.parametrize("family", ["glm", "glm-5"])
def test_tuning_glms_own_head_leaves_its_experts_as_they_were(checkpoint, cache_dir, tmp_path, family):
    folder = checkpoint(family)[1]
    arguments = "--model", folder, "--cache-dir", cache_dir, "--out", tmp_path, "--max-batch", 8
    done = run_main(train_mtp.main, *arguments, "--minutes", 0.02)
    assert done.returncode == 0, done.stderr
    assert "tuning the head" in done.stderr
    trunk = Checkpoint(str(folder), tmp_path)
    tuned = TrainedHead(Folder(tmp_path), trunk).tensors()
    for name, frozen in ("mlp.experts.2.up_proj.weight", True), ("eh_proj.weight", False), ("mlp.gate.weight", False):
        assert np.array_equal(tuned[name], trunk.tensors.values(f"model.layers.{tiny.LAYERS}.{name}")) == frozen
    with Engine(folder, cache_dir=cache_dir, speculation=Speculation.mtp(tmp_path, fixed_window=True)) as llm:
        assert finish(llm.complete("Hello", Sampling(max_tokens=9, ignore_eos=True)))[1].draft_n > 0


def test_an_eagle3_head_learns_from_recorded_answers_and_drafts_as_speculators_does(cache_dir, tmp_path):
    """Its states come from two hosts, and every one of its answers is read and not generated."""
    model = tiny.successor_model(dict(itertools.pairwise(LETTERS)))
    folder, out, data = tiny.save(model, tmp_path / "model"), tmp_path / "head", tmp_path / "answers.jsonl"
    answers = [{"role": "assistant", "content": (LETTERS[1:-1] * count).decode()} for count in (3, 4, 5)]
    data.write_text("\n".join(json.dumps({"messages": [{"role": "user", "content": "?"}, each]}) for each in answers))
    command = train_mtp.main, "--model", folder, "--cache-dir", cache_dir, "--out", out, "--minutes", 0.01
    with worker_here(folder, cache_dir) as worker:
        flags = "--data", data, "--max-batch", 3, "--peers", worker, "--draft-boundaries", "0,1,3"
        done = run_main(*command, "--kind", "eagle3", *flags)
    assert done.returncode == 0, done.stderr
    assert min(json.loads((out / "config.json").read_text())["farstage"]["agreement"]) > 0.9
    assert "holds a run with --kind eagle3 --draft-boundaries 0,1,3" in run_main(*command).stderr

    stages = Stages(folder, cache_dir, draft_head=out, buckets=(24,))
    prompt = list(LETTERS[:20])
    (answer,) = stages.run(chain(prompt, 0, [0, 1], sampled=1, draft_depth=3))
    assert bytes(answer.drafts) == LETTERS[21:24]
    judge = judges.SpeculatorsEagle3.load(model, out)
    for path, draft, confidence in zip(judges.paths_of(answer), answer.drafts, answer.draft_confidences, strict=True):
        expected = judge.logits([*prompt, *answer.tokens], path).softmax(-1)
        assert (draft, confidence) == (expected.argmax().item(), pytest.approx(expected.max().item(), rel=1e-3))
