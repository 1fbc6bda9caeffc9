"""The sampler keeps the tokens that transformers' processors keep, and draws them as often as it should."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.setup import native_library
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.rows import Rows
from models.kernels.sampling import SETTINGS, Lanes

VOCAB, DRAWS = 37, 6000
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)
CONTEXT = [int(token) for token in np.argsort(-LOGITS)[[0, 1, 1, 2, 2, 2, 30]]]


def draw(kernels, logits=LOGITS, biases=(), keys=None, positions=None, forbidden=None, **settings):
    """One row for each key, all after CONTEXT."""
    keys = np.arange(DRAWS) if keys is None else keys
    table, count = np.zeros(len(keys), SETTINGS), len(keys)
    for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1, "key_low": keys} | settings).items():
        table[name] = value
    table["biases"] = len(biases)
    tokens, values = (np.tile(column, (count, 1)) for column in zip(*biases, (0, 0.0), strict=True))
    lanes = Lanes(table.view(np.uint32).reshape(count, -1), tokens.astype(np.int32), values.astype(np.float32))
    positions = jnp.full(count, len(CONTEXT) - 1) if positions is None else jnp.asarray(positions)
    zeros = jnp.zeros((count, 1), jnp.int32)
    rows = Rows(jnp.int32(count), positions, jnp.arange(count), positions + 1, zeros, zeros)
    history = np.resize(CONTEXT, 16).astype(np.int32)
    return jax.device_get(jax.jit(kernels.sample)(np.tile(logits, (count, 1)), lanes, history, rows, forbidden))


@pytest.fixture(params=["tuned", "reference"])
def sampler(request, cache_dir):
    return functools.partial(
        draw, CpuKernels(native_library(cache_dir)) if request.param == "tuned" else ReferenceKernels()
    )


def assert_distribution(tokens, logits):
    expected, seen = torch.as_tensor(logits).softmax(-1).numpy(), np.bincount(tokens, minlength=VOCAB) / len(tokens)
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4.5 * np.sqrt(expected / len(tokens)) + 1e-3).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 1.4, "top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 1000, "top_p": 1e-9},
        {"repetition_penalty": 1.7, "temperature": 0.9, "top_k": 12, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_distribution_matches_transformers(sampler, settings):
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, processor in processors.items():
        if name in settings:
            scores = processor(settings[name])(torch.tensor([CONTEXT]), scores)
    assert_distribution(sampler(**settings).tokens, scores[0])


def test_openai_penalties_count_the_output_alone_and_biases_add(sampler):
    counts, expected = np.bincount(CONTEXT[2:], minlength=VOCAB), LOGITS.copy()
    expected -= 0.5 * (counts > 0) + 0.4 * counts
    expected[3] += 2
    sampled = sampler(presence_penalty=0.5, frequency_penalty=0.4, prompt_length=2, biases=[(3, 2.0)], logprobs=1)
    assert_distribution(sampled.tokens, expected)
    own = torch.tensor(LOGITS).log_softmax(-1).numpy()
    np.testing.assert_allclose(sampled.logprobs, own[sampled.tokens], atol=1e-5)
    np.testing.assert_array_equal(sampled.top_tokens[0], np.argsort(-LOGITS)[:20])
    np.testing.assert_array_equal(sampled.ranks, 1 + np.argsort(np.argsort(-LOGITS))[sampled.tokens])


def test_each_position_has_noise_of_its_own(sampler):
    assert_distribution(sampler(keys=np.zeros(DRAWS), positions=np.arange(DRAWS, dtype=np.int32)).tokens, LOGITS)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"logprobs": 1},
        {"temperature": 0.6, "top_k": 40, "top_p": 0.95},
        {"temperature": 1.4, "top_p": 0.7, "min_p": 0.01},
        {"top_k": 2},
        {"top_p": 1e-9},
        {"repetition_penalty": 1.7, "presence_penalty": 0.5, "frequency_penalty": 0.4, "prompt_length": 2},
        {"biases": [(3, 9.0), (4999, 8.0)], "top_k": 9000},
    ],
)
def test_the_cuda_sampler_draws_what_the_reference_draws(cuda, settings):
    """The emulator is too slow for thousands of draws. The logits tie often, and a thread has several."""
    logits = np.random.default_rng(0).normal(0, 2, 5000).round(2).astype(np.float32)
    logits[: len(LOGITS)] = LOGITS + 5
    ours, plain = (draw(kernels, logits, keys=np.arange(6), **settings) for kernels in (cuda, ReferenceKernels()))
    np.testing.assert_array_equal(ours.tokens, plain.tokens)
    np.testing.assert_allclose(ours.confidences, plain.confidences, atol=1e-4)
    np.testing.assert_allclose(ours.alternative_confidences, plain.alternative_confidences, atol=1e-4)
    np.testing.assert_array_equal(*(each.alternatives[plain.alternative_confidences > 0] for each in (ours, plain)))
    if "logprobs" in settings:
        np.testing.assert_array_equal(ours.top_tokens, plain.top_tokens)
        np.testing.assert_array_equal(ours.ranks, plain.ranks)
        np.testing.assert_allclose(ours.top_logprobs, plain.top_logprobs, atol=1e-5)
        np.testing.assert_allclose(ours.logprobs, plain.logprobs, atol=1e-5)


def test_the_cuda_sampler_obeys_a_mask_and_marks_non_finite_logits(cuda):
    all_but_33 = np.array([[-1, ~2]], np.int32)
    assert draw(cuda, keys=[0], forbidden=all_but_33, top_k=5).tokens == [33]
    for poison in np.nan, np.inf:
        assert np.isnan(draw(cuda, np.append(LOGITS, poison).astype(np.float32), keys=[0]).logprobs).all()


def test_tuned_and_reference_draw_the_same_tokens(cache_dir):
    tuned, plain = (draw(each, top_p=0.9) for each in (CpuKernels(native_library(cache_dir)), ReferenceKernels()))
    assert (tuned.tokens != plain.tokens).sum() <= 1
    np.testing.assert_allclose(tuned.confidences, plain.confidences, atol=1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_non_finite_logits_are_marked(sampler, poison):
    assert np.isnan(
        sampler(np.where(np.arange(VOCAB) == 36, poison, LOGITS).astype(np.float32), keys=[0]).logprobs
    ).all()
