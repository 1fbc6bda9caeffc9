"""Whether the kernels are right: close to the reference, and with the same bits for a row in any window."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from bench.card.layers import CardLayers
from engine.stage.hardware.devices import Devices
from models.cache import DeltaShape, KvShape, Sparsity
from models.kernels import cases, recurrent_cases
from models.kernels.cases import Case, Row
from models.kernels.checks import together
from models.kernels.cuda.setup import PROMPT_ROWS
from models.kernels.interface import Hidden, Kernels
from models.limits import PAGE_SIZE
from models.quant.formats import FORMATS

ATTENTION = {"grouped": (KvShape(2, 128), 6), "latent": (KvShape(1, 576, latent=512), 20)}  # With their groups.
DELTA_RULES = {
    "Gated DeltaNet": DeltaShape(2, 1, 128, 128, taps=4, by_channel=False),
    "Kimi Delta Attention": DeltaShape(2, 2, 128, 128, taps=4, by_channel=True),
}
POOLED = Sparsity(heads=32, size=128, top_k=40, pool=4)
PROMPT_BUCKET = 256
CHUNKS = (1, 1), (5, 8), (1, 1), (24, 24), (50, 64)  # Live rows, and their bucket.


def reference_cases(formats: tuple[str, ...]) -> Iterator[tuple[str, Case]]:
    for name in formats:
        windows = [cases.linear_case(FORMATS[name], rows, 0, inputs=1280, outputs=72) for rows in (1, 20, PROMPT_ROWS)]
        yield f"products in {name}", together(*windows)
    for rows in 1, 20, PROMPT_ROWS:
        yield f"experts at {rows} rows", cases.moe_case(FORMATS["Q4_K"], rows, padding=0)
    for name, (shape, group) in ATTENTION.items():
        for dtype in "bfloat16", "int8":
            yield f"{name} attention in {dtype}", cases.attention_case(shape, dtype, context=70, group=group)
    yield "attention with heads of 256", cases.attention_case(KvShape(1, 256), "bfloat16", context=40, group=8)
    unrotated = KvShape(1, 512, latent=512, access="sparse")
    yield "pooled sparse attention", cases.attention_case(unrotated, "bfloat16", context=50, group=2, sparsity=POOLED)
    for name, delta in DELTA_RULES.items():
        yield name, recurrent_cases.delta_case(delta)
    yield "gates and residual streams", together(recurrent_cases.gate_case, recurrent_cases.streams_case(4))
    yield "sampler", cases.sampler_case


def is_same_in_a_loop(kernels: Kernels, devices: Devices) -> bool:
    """An MTP head drafts in a loop, which puts a plan's launches inside a conditional node of the CUDA graph."""
    trips = 3

    def both(count: Array) -> tuple[Hidden, Hidden]:
        drawn = cases.Drawn(kernels)
        weights = drawn.mlp(FORMATS["BF16"], hidden=256, width=128)
        x = drawn.normal(1, 256)

        def advance(_: Array, y: Hidden) -> Hidden:
            return kernels.mlp(y, weights, jnp.int32(1), residual=y)

        return lax.fori_loop(0, count, advance, x), lax.fori_loop(0, trips, advance, x, unroll=True)

    count = np.int32(trips)
    looped, unrolled = devices.compile(jax.jit(both).lower(count))(count)
    return np.array_equal(looped, unrolled)


def is_same_in_any_window(layers: CardLayers, prompt_rows: int) -> bool:
    """Runs the same rows as one prompt, in windows of several sizes, and as one branch of a tree."""
    count = sum(live for live, _ in CHUNKS)
    x = np.random.default_rng(0).standard_normal((count, layers.config.hidden_size), np.float32)
    chain = [Row(position, lane=0) for position in range(count)]
    as_prompt = layers.run(x, chain, PROMPT_BUCKET)
    # Only the longest prompts get the widest tiles of experts and of queries.
    as_long_prompt = layers.run(x, chain, max(prompt_rows, PROMPT_BUCKET))

    parts = []
    start = 0
    for live, bucket in CHUNKS:
        parts.append(layers.run(x[start : start + live], chain[start : start + live], bucket))
        start += live

    # Two wrong guesses take the home slots, and the right rows go beside them.
    fork = 31
    spare = layers.spare_page * PAGE_SIZE
    tree = [*chain[fork : fork + 2], Row(fork, 0, (spare + 3,)), Row(fork + 1, 0, (spare + 3, spare))]
    on_branch = layers.run(x[[0, 1, fork, fork + 1]], tree, bucket=8)[2:]
    return bool(
        np.isfinite(as_prompt).all()
        and np.array_equal(as_long_prompt, as_prompt)
        and np.array_equal(np.concatenate(parts), as_prompt)
        and np.array_equal(on_branch, as_prompt[fork : fork + 2])
    )
