"""The TPU's kernels, run by Pallas's interpreter, and what happens when one is wrong."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from models.cache import KvShape
from models.kernels import cases
from models.kernels.checks import KernelWorkload, disagreement
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.tpu import attention, products, setup
from models.kernels.tpu.backend import TpuKernels
from models.quant.formats import FORMATS

TPU = TpuKernels(interpret=True)


@pytest.mark.parametrize(
    ("name", "rows"), [("BF16", 5), ("FP8", 1), ("Q4_K", 70), ("Q6_K", 5), ("IQ4_NL", 5), ("NVFP4", 5)]
)
def test_products(name, rows):
    assert 0 < disagreement(cases.moe_case(FORMATS[name], rows), TPU) < 0.008


@pytest.mark.parametrize(
    ("shape", "dtype", "calls"), [(KvShape(2, 128), "bfloat16", 2), (KvShape(1, 48, 32), "int8", 0)]
)
def test_the_operands_of_jaxs_ragged_attention_are_right_by_its_own_reference(monkeypatch, shape, dtype, calls):
    """Pallas cannot interpret the kernel itself. Trees and padded lines do not reach it."""

    def judge(q, pages, *rest):
        judged.append(len(q))
        y = ref_ragged_paged_attention(q.astype(jnp.float32), pages.astype(jnp.float32), *rest)
        return jnp.pad(y, ((0, len(q) - len(y)), (0, 0), (0, 0)))

    def in_place_of_the_kernel(q, *rest, **_):
        return jax.pure_callback(judge, jax.ShapeDtypeStruct(q.shape, jnp.float32), q, *rest)

    judged = []
    monkeypatch.setattr(attention, "ragged_paged_attention", in_place_of_the_kernel)
    monkeypatch.setattr(TpuKernels, "einsum", ReferenceKernels().einsum)  # The CPU lacks some bfloat16 products.
    assert 0 < disagreement(cases.attention_case(shape, dtype), TPU) < 0.012
    assert len(judged) == calls


def test_a_kernel_that_fails_its_check_is_named_and_not_used(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr(products, "_quantised", lambda x, matrix, *_: jnp.ones((len(x), matrix.outputs)))
    monkeypatch.setattr(cases, "attention_case", lambda *_: broken)
    monkeypatch.setattr(setup, "PROMPT_ROWS", 5)
    kernels = setup.checked(TPU, KernelWorkload([FORMATS["Q8_0"]], KvShape(1, 32), "bfloat16", 6))
    assert kernels.failed == {"matmul Q8_0", "attention"}
    assert "the TPU's matmul Q8_0 kernel differs from its reference" in caplog.text
    assert "attention kernel failed (RuntimeError: no such instruction)" in caplog.text
    assert disagreement(cases.moe_case(FORMATS["Q8_0"]), kernels) < 0.008
