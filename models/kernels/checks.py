"""At start-up each tuned kernel is held against its reference on a small input. One that fails is not used."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from models.kernels.attention import attention, rotary_turns
from models.kernels.backend import Backend, Live
from models.kernels.build import BuildError, build, native_compiler
from models.kernels.experts import mix, route
from models.kernels.formats import F32, FORMATS, NUMBERS, Format
from models.kernels.library import Library, open_library
from models.kernels.matmul import grouped_matmul, matmul
from models.kernels.matrix import Matrix
from models.kernels.pool import KvShape, Pool
from models.kernels.rows import Rows
from models.kernels.rowwise import rms_norm, swiglu
from models.kernels.sampling import SETTINGS, Lanes, sample
from models.limits import MAX_BRANCH

log = logging.getLogger(__name__)

Case = Callable[[Backend], Array]  # The same small computation on any back end.
TOLERANCE = 0.02  # Of the error's norm over the result's. Rounding to bfloat16 gives a quarter of this.


def native_library(cache_dir: Path) -> Library | None:
    """The kernels for this processor, or None, with a warning. A build is checked once."""
    try:
        library = open_library(build(native_compiler(), cache_dir))
        if not (passed := library.path.with_suffix(".checked")).exists():
            cases = {"attention": attention_case(KvShape(2, 32), "float32"), "row": _row_case}
            cases |= {f"matmul {name}": matmul_case(FORMATS[name]) for name in ("BF16", "Q4_K")}
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                if faults := _faults(cases, Backend(dtype="bfloat16", library=library)):
                    raise BuildError("; ".join(f"the CPU's {name} kernel {fault}" for name, fault in faults.items()))
            passed.touch()
    except (BuildError, OSError) as error:
        log.warning("%s; using the plain JAX kernels, which are several times slower. Install GCC or clang.", error)
        return None
    return library


def checked(backend: Backend, formats: Collection[Format], shape: KvShape, kv_dtype: str, group: int) -> Backend:
    """The back end without those of its Pallas kernels that fail for these weights and this pool.

    A kernel has other tiles for a prompt than for a few rows, and is tried with both.
    """
    if not backend.pallas:
        return backend
    kinds = {f"matmul {form.name}": form.cut(256) for form in sorted(formats, key=repr) if form != F32}
    cases = {name: _both(matmul_case(form), matmul_case(form, rows=130)) for name, form in kinds.items()}
    cases["attention"] = attention_case(shape, kv_dtype, 140, group)
    faults = _faults(cases, backend)
    for name, fault in faults.items():
        log.warning("the %s's %s kernel %s; using its slower reference", backend.platform.upper(), name, fault)
    return dataclasses.replace(backend, failed=frozenset(faults))


def _both(first: Case, second: Case) -> Case:
    return lambda backend: jnp.concatenate([first(backend), second(backend)])


def _faults(cases: Mapping[str, Case], backend: Backend) -> dict[str, str]:
    faults = {}
    for name, case in cases.items():
        try:
            if not (error := disagreement(case, backend)) < TOLERANCE:
                faults[name] = f"differs from its reference by {error:.0%}"
        except Exception as error:  # Compilers fail in many kinds.
            faults[name] = f"failed ({f'{type(error).__name__}: {error}'.splitlines()[0][:200]})"
    return faults


def disagreement(case: Case, backend: Backend) -> float:
    plain = Backend(backend.platform, "float32")
    ours, right = (np.asarray(jax.jit(functools.partial(case, each))()) for each in (backend, plain))
    return float(np.linalg.norm(ours - right) / np.linalg.norm(right))


def random_planes(form: Format, outputs: int, inputs: int, choose: np.random.Generator) -> dict[str, np.ndarray]:
    """Any bits for the codes, and scales that keep the weights small."""
    planes = {}
    for name, (covers, dtype) in form.planes().items():
        shape = outputs, inputs // covers
        if dtype == np.uint32 or dtype == np.int8:
            planes[name] = choose.integers(0, 2**32 if dtype == np.uint32 else 64, shape).astype(dtype)
            continue
        number = NUMBERS.get(form.kind) or np.dtype(np.float32 if form.kind == "fp8" else np.float16)
        planes[name] = (choose.normal(size=shape) * (1e-3 if form.quantised else 1)).astype(number).view(dtype)
    return planes


def matmul_case(form: Format, rows: int = 5, inputs: int = 256, outputs: int = 128) -> Case:
    """The second layer of a stack, as a dense matrix and as three experts, of which one pick is held elsewhere."""

    def case(backend: Backend) -> Array:
        choose, live = np.random.default_rng(0), Live(jnp.int32(rows), backend)
        abstract = Matrix.abstract(form, 6, 3, inputs, outputs, backend)
        planes = {name: np.zeros(plane.shape, plane.dtype) for name, plane in abstract.planes.items()}
        for member in range(6):
            for name, plane in random_planes(form, outputs, inputs, choose).items():
                abstract.place(plane, planes[name][member])
        x = choose.normal(size=(rows + 3, 2, inputs)).astype(np.float32)
        chosen = np.argsort(choose.random((rows + 3, 4)), axis=1)[:, :2].astype(np.int32) - 1
        # Behind a barrier, the compiler does not work the whole case out itself.
        held, x, chosen = jax.lax.optimization_barrier((planes, x, chosen))
        matrix = dataclasses.replace(abstract, planes=held, layer=jnp.int32(1))
        products = (grouped_matmul(inputs, matrix, chosen, live) for inputs in (x, x[:, :1]))
        return jnp.concatenate([matmul(x[:, 0], matrix, live)[:, None], *products], axis=1)[:rows]

    return case


def attention_case(shape: KvShape, dtype: str, context: int = 40, group: int = 6, skip_first: bool = False) -> Case:
    """In the second layer of a pool: a prefill of one lane; then its next rows, beside another lane's small tree."""

    def case(backend: Backend) -> Array:
        choose, pages = np.random.default_rng(0), context // 16 + 2
        table = choose.permutation(2 * pages).reshape(2, pages).astype(np.int32)
        pool, spare = Pool.empty(2, 2 * pages + 1, shape, dtype, backend), 2 * pages * 16
        windows: list[list[tuple[int, int, tuple[int, ...]]]] = [
            [(position, 0, ()) for position in range(context)],
            [(context + step, 0, ()) for step in range(3)],
        ]
        windows[1] += [(0, 1, ()), (1, 1, ()), (1, 1, (spare + 5,)), (2, 1, (spare + 5, spare + 1))]
        results = []
        for window in windows:
            lines = np.zeros((len(window) + 1, 3 + MAX_BRANCH), np.int32)
            for line, (position, lane, branch) in zip(lines, window, strict=False):
                line[: 3 + len(branch)] = position, lane, position + 1 - len(branch), *branch
            qkv = choose.normal(size=(len(lines), (group * shape.heads + shape.entries) * shape.size))
            qkv, held, tables = jax.lax.optimization_barrier((qkv.astype(np.float32), lines, table))
            live = Live(jnp.int32(len(window)), backend)
            rows = Rows(live, held[:, 0], held[:, 1], held[:, 2], held[:, 3:], tables, skip_first)
            turns = rotary_turns(jnp.array([1, 0.1, 0.01, 0.001]), rows)
            y, pool = attention(qkv, turns, pool, jnp.int32(1), rows, shape.size**-0.5)
            results.append(y[: len(window)])
        return jnp.concatenate(results)

    return case


def _row_case(backend: Backend) -> Array:
    """The small kernels, and the sampler."""
    choose, live = np.random.default_rng(0), Live(jnp.int32(2), backend)
    x, index = jnp.asarray(choose.normal(size=(2, 3, 50)), jnp.float32), jnp.arange(2)
    chosen, weights = route(x[:, 0], x[0, 1], 3, True, 2.5, live)
    y = mix(swiglu(rms_norm(x, x[0, 2], 1e-5, live), live), weights, live)
    settings = np.array([(0.8, 0.9, 0, 1, 0, 0, 20, 0, 1, 0, 7, 7)] * 2, SETTINGS).view(np.uint32).reshape(2, -1)
    zeros = jnp.zeros((2, MAX_BRANCH), jnp.int32)
    lanes = Lanes(jnp.asarray(settings), zeros, zeros.astype(jnp.float32))
    sampled = sample(x[:, 1], lanes, zeros[0], Rows(live, index, index, index + 1, zeros, zeros))
    return jnp.concatenate([y, chosen / 50, sampled.tokens[:, None] / 50, sampled.top_logprobs], axis=1)
