"""The head that is trained is the head that is served."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from engine.training.eagle3 import Eagle3Recipe
from engine.training.mtp import divide, starting_point
from engine.training.rollout import build, rollout
from engine.training.store import StateStore
from engine.training.teacher import LENGTH, STEPS, read_teacher
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import NativeHead
from tests import judges, tiny
from tests.helpers import oracle_chain, random_tokens


@pytest.mark.parametrize(
    ("family", "before"), [("flash", 0), ("glm", 17)], ids=["first in its stretch", "after another sequence"]
)
def test_a_rollout_matches_transformers_at_every_depth(checkpoint, tmp_path, family, before):
    model, folder = checkpoint(family)
    trunk, tokens, store = Checkpoint(str(folder), tmp_path), random_tokens(30), StateStore(tmp_path, 54, 0)
    drafts = random_tokens(STEPS + 1, seed=2)
    expected = oracle_chain(model, tokens, drafts)
    text = tokens + drafts
    with torch.no_grad():
        states = model.model(torch.tensor([text])).last_hidden_state[0].numpy()
    if before:
        store.append(random_tokens(before, seed=1), 3, np.ones((before, 54), jnp.bfloat16))
    store.append(text, 5, states.astype(jnp.bfloat16))

    teacher = read_teacher(trunk, lambda *_: None)
    tensors, frozen = divide(starting_point(trunk, NativeHead(trunk), teacher, store, lambda *_: None), trunk)
    batch = teacher.batch(store.read([0], LENGTH + STEPS))
    head = build({**tensors, **frozen}, trunk.config, None)
    exact = batch.states.at[0, before : before + len(text)].set(states)[:, :LENGTH]
    guessed = rollout(head, trunk.config, batch.embedded, exact, batch.positions, batch.visible, [1] * STEPS)
    origin = before + len(tokens) - 2
    for step in range(STEPS):
        np.testing.assert_allclose(guessed[step][0, origin] @ teacher.head.T, expected[step], atol=3e-4)
    # Only origins in a reply count, and no step runs past its end.
    assert batch.counted[:, 0, before:].sum(axis=1).tolist() == [len(text) - 5] * STEPS


def test_an_eagle3_rollout_matches_what_speculators_makes_of_its_export(checkpoint, tmp_path):
    """The self heads exist only in the export, where they must attend to nothing but their own rows."""
    model, folder = checkpoint("llama")
    trunk, text, boundaries = Checkpoint(str(folder), tmp_path), random_tokens(40), [0, 2, 3]
    with torch.no_grad():
        states = judges.states_at(model, text, [tiny.LAYERS, *boundaries])[0].numpy()
    store = StateStore(tmp_path / "states", 4 * 54, 0)
    store.append(text, 5, states.astype(jnp.bfloat16))
    teacher = read_teacher(trunk, lambda *_: None)
    recipe = Eagle3Recipe(trunk, boundaries, teacher, store)
    choose = np.random.default_rng(0)
    tensors = {name: x + choose.normal(0, 0.05, x.shape).astype(np.float32) for name, x in recipe.tensors.items()}
    drafted = np.arange(250, 50, -1)
    recipe.save(tmp_path, tensors, drafted, agreement=[])

    judge = judges.SpeculatorsEagle3.load(model, tmp_path)
    batch = teacher.batch(store.read([0], LENGTH + STEPS))
    guessed = recipe.rollout(tensors | recipe.frozen, batch, [1] * STEPS)
    for step in range(STEPS):
        expected = judge.logits(text[:30], text[30 : 30 + step])[drafted]
        np.testing.assert_allclose(guessed[step][0, 28] @ teacher.head[drafted].T, expected, atol=0.06)  # bfloat16.
