"""The accelerators' kernels, run by Pallas's interpreter, and what happens when one is wrong."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from models.kernels import checks, gpu_matmul, tpu_attention
from models.kernels.backend import Backend
from models.kernels.checks import attention_case, checked, disagreement, matmul_case
from models.kernels.formats import BF16, FORMATS
from models.kernels.pool import KvShape
from tests import writers
from tests.helpers import Stages, assert_matches, random_tokens

GPU, TPU = (Backend(platform, "bfloat16", pallas=True, interpret=True) for platform in ("gpu", "tpu"))


@pytest.mark.parametrize("backend", [GPU, TPU], ids=["gpu", "tpu"])
@pytest.mark.parametrize(("name", "rows"), [("BF16", 5), ("FP8", 1), ("Q4_K", 70), ("Q6_K", 5), ("IQ4_NL", 5)])
def test_matmul(backend, name, rows):
    assert 0 < disagreement(matmul_case(FORMATS[name], rows, 512), backend) < 0.005


@pytest.mark.parametrize(
    ("shape", "dtype", "context", "skip_first"),
    [
        (KvShape(2, 16), "bfloat16", 270, False),
        (KvShape(1, 32), "int8", 20, True),
        (KvShape(1, 48, 32), "bfloat16", 40, False),
    ],
)
def test_gpu_attention(shape, dtype, context, skip_first):
    assert 0 < disagreement(attention_case(shape, dtype, context, 3, skip_first), GPU) < 0.005


@pytest.mark.parametrize(("shape", "dtype"), [(KvShape(2, 128), "bfloat16"), (KvShape(1, 48, 32), "int8")])
def test_tpu_attention(monkeypatch, shape, dtype):
    """Pallas cannot interpret JAX's ragged kernel, so what we hand it is judged by a plain reading of its contract."""

    def ragged(q, pages, lengths, tables, starts, count, **_):
        row = jnp.arange(len(q))
        run = jnp.minimum((row[:, None] >= starts[1:]).sum(axis=1), count[0] - 1)
        kv = pages[tables[run]].reshape(len(q), -1, *pages.shape[2:]).astype(jnp.float32)
        visible = jnp.arange(kv.shape[1]) <= (lengths[run] - starts[run + 1] + row)[:, None]
        scores = jnp.einsum("rhgs,rnhs->rhgn", q.reshape(len(q), shape.heads, -1, shape.size), kv[:, :, 0::2])
        weights = jnp.exp(scores) * visible[:, None, None]
        return jnp.einsum("rhgn,rnhs->rhgs", weights / weights.sum(-1, keepdims=True), kv[:, :, 1::2]).reshape(q.shape)

    monkeypatch.setattr(tpu_attention, "ragged_paged_attention", ragged)
    case = attention_case(shape, dtype)
    assert 0 < disagreement(lambda backend: case(backend if backend.pallas else Backend()), TPU) < 0.005


def test_a_kernel_that_fails_its_check_is_named_and_not_used(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(gpu_matmul, "_multiply", lambda x, matrix, *rest: jnp.ones((len(rest[2]), matrix.outputs)))
    monkeypatch.setattr(checks, "attention_case", lambda *_: broken)
    backend = checked(GPU, [BF16], KvShape(1, 32), "bfloat16", 6)
    assert backend.failed == {"matmul BF16", "attention"}
    assert "the GPU's matmul BF16 kernel differs from its reference" in caplog.text
    assert "attention kernel failed (RuntimeError: no such instruction)" in caplog.text
    assert disagreement(matmul_case(BF16), backend) < 0.005


def test_a_gpu_stage_with_experts_in_ram_and_a_wide_window(aligned, cache_dir, tmp_path, monkeypatch):
    """The CPU stands in for the card, with its layouts, its staged loading and its plain kernels."""

    def as_gpu(machine):
        machine.platform, machine.settings = "gpu", machine.settings.model_copy(update={"cpu_experts": 2})

    monkeypatch.setattr("models.checkpoint.loader.STAGING", 1 << 16)
    path, values = writers.write_gguf(
        aligned("glm"), tmp_path, "glm", lambda name: "Q5_K" if "up_e" in name else "Q4_K"
    )
    stages, tokens = Stages(path, cache_dir, adapt=as_gpu, buckets=(8,), rows=256), random_tokens(130)
    assert stages.stages[0].backend == dataclasses.replace(GPU, dtype="float32", pallas=False, interpret=False)
    assert_matches(writers.oracle_of(values), tokens, *stages.top(tokens, [60, 3, 60, 7]), 1e-3)
    on_device = [leaf.shape[0] for leaf in stages.stages[0]._weights if leaf.dtype == np.uint32]
    assert max(on_device) == 4, "one layer's four experts"
