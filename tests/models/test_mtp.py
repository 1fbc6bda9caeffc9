"""A mistake in the head only lowers acceptance, so its drafts are held against transformers' MTP module."""

import numpy as np
import pytest

from engine.window import LaneSettings
from tests import tiny
from tests.helpers import Stages, chain, oracle_chain, random_tokens

TABLE = [9, 3, 7, 1, 5, 2, 8]


def assert_drafts(answer, model, tokens):
    logits = oracle_chain(model, tokens, answer.drafts)
    assert len(answer.drafts) == 4
    assert answer.drafts == logits.argmax(-1).tolist()
    # The winner's probability depends on every logit.
    np.testing.assert_allclose(answer.draft_confidences, logits.softmax(-1).max(-1).values, rtol=3e-4)
    assert answer.draft_alternatives == logits.topk(4).indices[:, 1:].ravel().tolist()


@pytest.mark.parametrize(
    ("family", "cuts", "tuned"), [("flash", (), True), ("glm-5", (1,), True), ("glm", (2,), True), ("glm", (), False)]
)
def test_drafts_match_transformers_after_prefill_and_after_rejects(checkpoint, cache_dir, family, cuts, tuned):
    model, folder = checkpoint(family)
    stages, tokens = Stages(folder, cache_dir, cuts, tuned=tuned, mtp=True), random_tokens(78)
    stages.run(chain(tokens[:50], 0, TABLE, sampled=0))
    (answer,) = stages.run(chain(tokens[50:], 50, TABLE, sampled=1, draft_depth=4))
    tokens += answer.tokens
    assert_drafts(answer, model, tokens)

    for right in 2, 0, 3:
        future = list(tokens)
        for _ in range(right + 1):
            future.append(int(tiny.logprobs_of(model, future)[-1].argmax()))
        wrong = [(future[-1] + 1) % 256, 5, 6]
        start = len(tokens) - 1
        (answer,) = stages.run(chain(future[start:-1] + wrong, start, TABLE, draft_depth=4))
        tokens = future
        assert_drafts(answer, model, tokens)


def test_a_chain_ends_at_its_floor_and_lanes_do_not_mix(checkpoint, cache_dir):
    stages = Stages(checkpoint("glm")[1], cache_dir, mtp=True)
    first = chain(random_tokens(20), 0, [0, 1], sampled=1, draft_depth=5)
    second = chain(random_tokens(9, seed=1), 0, [4], lane=2, sampled=1, draft_depth=5, draft_floor=0.9)
    (alone,), (other,) = stages.run(first), stages.run(second)
    assert (len(alone.drafts), len(other.drafts)) == (5, 1)
    assert [answer.drafts for answer in stages.run(second, first)] == [other.drafts, alone.drafts]


def test_drafts_use_the_targets_noise(alphabet_model, cache_dir):
    """So hot that the noise alone picks the token: a drafter with other noise would never agree."""
    stages, settings = Stages(alphabet_model, cache_dir, mtp=True), LaneSettings(temperature=50.0, key=11)
    (first,) = stages.run(chain([97], 0, [0], settings=settings, draft_depth=6))
    (second,) = stages.run(chain([*first.tokens, *first.drafts[:-1]], 1, [0], settings=settings))
    assert second.tokens == first.drafts
    assert len(set(first.drafts) - set(range(97, 123))) >= 4


def test_no_time_goes_on_drafts_that_stage_0_cannot_use(alphabet_model, cache_dir):
    stages = Stages(alphabet_model, cache_dir, mtp=True)

    def drafts(text, start, **fields):
        return bytes(stages.run(chain(list(text), start, [0], draft_depth=2, **fields))[0].drafts)

    assert drafts(b"ab", 0, settled=[1]) == b""
    assert drafts(b"cd", 2, follows=True) == b"fg"
    assert drafts(b"eX", 4, follows=True, settled=[5]) == b"gh"
    assert drafts(b"gh", 6, follows=True) == b""
    assert drafts(b"f", 5) == b"hi"
