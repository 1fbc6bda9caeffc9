"""A run of layers. Where the back end allows, it is a loop, so that ninety layers compile as quickly as two."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.interface import Hidden, KernelContext
from models.kernels.rows import AttentionMetadata
from models.layers.decoder import DecoderLayer
from models.layers.pools import Pools
from models.quant.matrix import LayerIndex, is_stack

BuildLayer = Callable[[Weights, Any, int], DecoderLayer]  # From its weights, the config and its index.


class Carried(NamedTuple):
    x: Hidden
    pools: Pools
    taps: Float[Array, "taps+1 rows hidden"] | None = None  # The layers that are not tapped write the last.


class Run(NamedTuple):
    """Neighbouring layers of one kind."""

    start: int = 0  # In the kind's stack.
    stop: int = 0
    first_layer: int = 0  # Among the stage's.
    first_in_pool: int = 0  # Among those that attend, or among those that are recurrent.


class Layers(nnx.Module):
    """Layers with the same modules and formats are one *kind*, and one module holds a kind's weights, stacked."""

    def __init__(self, weights: Weights, config: ModelConfig, layers: range, build_layer: BuildLayer) -> None:
        with_experts = [index for index in layers if config.has_experts(index)]
        offloaded = with_experts[: weights.source.config.offloaded_layers]

        def build(source: Weights, indices: list[int]) -> DecoderLayer:
            names = [f"model.layers.{index}" for index in indices]
            return build_layer(source.stack(names, offloads_experts=indices[0] in offloaded), config, indices[0])

        kinds: dict[Any, list[int]] = {}
        for index in layers:
            structure = jax.tree.structure(build(weights.abstract(), [index]))
            kinds.setdefault((structure, index in offloaded), []).append(index)
        members = list(kinds.values())
        self.kinds = nnx.List([build(weights, indices) for indices in members])
        self.rounds = _rounds(members, layers, config)

    def __call__(
        self,
        x: Hidden,
        pools: Pools,
        metadata: AttentionMetadata,
        context: KernelContext,
        tapped: Sequence[int] = (),
        residual_dtype: str = "float32",
    ) -> Carried:
        """`taps` gets the residual stream that enters each of the `tapped` layers, counted from the first here."""

        def one_layer(kind: DecoderLayer, run: Run, index: LayerIndex, carried: Carried) -> Carried:
            taps = _tap(carried, tapped, run.first_layer + index - run.start)
            field = "recurrent" if kind.is_recurrent else "attention"
            in_pool = run.first_in_pool + index - run.start
            x, pool = _one_of(kind, index)(carried.x, getattr(carried.pools, field), in_pool, metadata, context)
            if residual_dtype != "float32":
                x = context.kernels.round_residual(x, residual_dtype, context.live)
            return Carried(x, carried.pools._replace(**{field: pool}), taps)

        def one_round(carried: Carried, runs: Any) -> tuple[Carried, None]:
            for kind, bounds in zip(self.kinds, runs, strict=True):
                run = Run(*bounds)
                carried = loop(run.start, run.stop, functools.partial(one_layer, kind, run), carried)
            return carried, None

        loop: Any = _unrolled if context.kernels.unrolls_layers else lax.fori_loop
        carried = Carried(x, pools, jnp.zeros((len(tapped) + 1, *x.shape), x.dtype) if tapped else None)
        # Kinds alternate where some layers are recurrent, and in files that mix formats from layer to layer.
        if len(self.rounds) > 1 and not context.kernels.unrolls_layers:
            return lax.scan(one_round, carried, jnp.asarray(np.array(self.rounds, np.int32)))[0]
        for runs in self.rounds:
            carried, _ = one_round(carried, runs)
        return carried


def _tap(carried: Carried, tapped: Sequence[int], layer: LayerIndex) -> Array | None:
    if carried.taps is None:
        return None
    if isinstance(layer, int):
        return carried.taps.at[tapped.index(layer)].set(carried.x) if layer in tapped else carried.taps
    place = jnp.argmax(jnp.append(jnp.array(tapped) == layer, True))
    return lax.dynamic_update_index_in_dim(carried.taps, carried.x, place, axis=0)


def _rounds(members: Sequence[list[int]], layers: range, config: ModelConfig) -> tuple[tuple[Run, ...], ...]:
    """The layers in order, as rounds that each take a run of every kind in turn. A run may be empty."""
    kind_of = {index: kind for kind, indices in enumerate(members) for index in indices}
    rounds: list[list[Run]] = []
    last_kind = len(members)
    for kind, neighbours in itertools.groupby(layers, kind_of.__getitem__):
        indices = list(neighbours)
        if kind <= last_kind:
            rounds.append([Run()] * len(members))
        last_kind = kind
        start = members[kind].index(indices[0])
        earlier = [config.is_recurrent(index) for index in range(layers.start, indices[0])]
        rounds[-1][kind] = Run(
            start, start + len(indices), len(earlier), earlier.count(config.is_recurrent(indices[0]))
        )
    return tuple(map(tuple, rounds))


def _unrolled(start: int, stop: int, body: Callable[[int, Carried], Carried], carried: Carried) -> Carried:
    for index in range(start, stop):
        carried = body(index, carried)
    return carried


def _one_of(kind: DecoderLayer, index: LayerIndex) -> DecoderLayer:
    layer: DecoderLayer = jax.tree.map(lambda stack: dataclasses.replace(stack, layer=index), kind, is_leaf=is_stack)
    return layer
