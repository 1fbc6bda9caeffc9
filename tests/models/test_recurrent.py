"""Qwen3.5 and GLM-5.3-Flash equal transformers, and a row has the same bits however it comes."""

import numpy as np
import pytest

from tests import tiny
from tests.helpers import Stages, assert_matches, random_tokens

CHUNKS = (64, 1, 7, 20, 58)
TOKENS = random_tokens(sum(CHUNKS))


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_the_reference_matches_transformers_when_split(checkpoint, cache_dir, family):
    model, folder = checkpoint(family)
    assert_matches(model, TOKENS, *Stages(folder, cache_dir, [1], tuned=False).top(TOKENS, CHUNKS), 2e-4)


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_the_cpu_matches_transformers_and_no_cut_or_window_changes_a_bit(checkpoint, cache_dir, family):
    model, folder = checkpoint(family)
    whole = Stages(folder, cache_dir, buckets=(1,)).top(TOKENS, [1] * len(TOKENS))
    assert_matches(model, TOKENS, *whole, 2e-4)
    np.testing.assert_array_equal(Stages(folder, cache_dir, [2, 3]).top(TOKENS, CHUNKS), whole)
