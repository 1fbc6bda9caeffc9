"""At start-up, tuned kernels are held against the reference on small inputs. One that fails is not used."""

import contextlib
import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from models.cache import DeltaShape, KvShape, Sparsity
from models.kernels.cases import Case
from models.kernels.interface import Kernels
from models.kernels.reference.backend import ReferenceKernels
from models.quant.formats import Format
from models.quant.matrix import matrices_in
from models.sharding import Shard

TOLERANCE = 0.03  # Of the error's norm over the result's. Rounding to bfloat16 gives a quarter of this.


class KernelWorkload(NamedTuple):
    """What a stage will ask of its kernels."""

    formats: Collection[Format]
    kv_shape: KvShape
    kv_dtype: str
    group: int  # Query heads for each KV head.
    top_k: int = 0  # Experts for each token, if there are any.
    input_sizes: Collection[int] = ()  # Of its matrices.
    head_kv_shapes: Collection[KvShape] = ()  # Of a draft head, whose attention may be unlike the trunk's.
    sparsity: Sparsity | None = None
    delta_shape: DeltaShape | None = None  # With the heads of all devices.
    streams: int = 1  # Of the residual.

    @staticmethod
    def of(modules: Sequence[Any], kv_dtype: str) -> "KernelWorkload":
        """From a trunk and any other modules, which need only shapes for their arrays."""
        trunk = modules[0]
        matrices = matrices_in(modules)
        config = trunk.config
        return KernelWorkload(
            formats={matrix.format for matrix in matrices},
            kv_shape=trunk.kv_shape,
            kv_dtype=kv_dtype,
            group=trunk.query_heads // trunk.kv_shape.heads,
            top_k=config.routing[0] if any(map(config.has_experts, range(config.num_hidden_layers))) else 0,
            input_sizes={matrix.inputs for matrix in matrices},
            head_kv_shapes=[module.kv_shape for module in modules[1:] if hasattr(module, "kv_shape")],
            sparsity=trunk.sparsity,
            delta_shape=config.delta_shape(Shard()),
            streams=config.streams,
        )


def together(*cases: Case) -> Case:
    return lambda kernels: jnp.concatenate([case(kernels).ravel() for case in cases])


def run_case(case: Case, kernels: Kernels) -> jax.Array:
    result: jax.Array = jax.jit(functools.partial(case, kernels))()
    return result


def disagreement(case: Case, kernels: Kernels) -> float:
    """The error's norm over the result's. The reference runs in float32."""
    ours = run_case(case, kernels)
    (device,) = ours.devices()
    right = np.asarray(run_case(case, ReferenceKernels("float32", device.platform)))
    return float(np.linalg.norm(np.asarray(ours) - right) / np.linalg.norm(right))


def find_faults(cases: Mapping[str, Case], kernels: Kernels, library: Path | None = None) -> dict[str, str]:
    """What is wrong with each case that fails. A built `library` passes each case once, and a file records that."""
    faults = {}
    for name, case in cases.items():
        passed = library and library.with_suffix(f".{hashlib.sha256(name.encode()).hexdigest()[:8]}.checked")
        if passed and passed.exists():
            continue
        if fault := _fault(case, kernels):
            faults[name] = fault
        elif passed:
            with contextlib.suppress(OSError):  # With a cache that takes no mark, every start runs the checks.
                passed.touch()
    return faults


def _fault(case: Case, kernels: Kernels) -> str | None:
    try:
        error = disagreement(case, kernels)
    except Exception as failure:  # Compilers fail in many kinds.
        return f"failed ({f'{type(failure).__name__}: {failure}'.splitlines()[0][:200]})"
    return None if error < TOLERANCE else f"differs from its reference by {error:.0%}"
