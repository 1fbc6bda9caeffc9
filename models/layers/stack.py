"""A run of layers as a loop, so that compiling takes as long for ninety layers as for two."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.kernels.gpu_matmul import addressable
from models.kernels.matrix import Matrix
from models.kernels.pool import Pool
from models.kernels.rows import Rows
from models.layers.decoder import DecoderLayer

Carried = tuple[Float[Array, "rows hidden"], Pool]


class Layers(nnx.Module):
    """Layers with the same modules and formats are one *kind*, and one module holds a kind's weights, stacked."""

    def __init__(self, weights: Weights, config: ModelConfig, layers: range) -> None:
        in_ram = [index for index in layers if config.has_experts(index)][: weights.source.holding.ram_layers]

        def build(source: Weights, indices: list[int]) -> DecoderLayer:
            stacked = source.stack([f"model.layers.{index}" for index in indices], in_ram=indices[0] in in_ram)
            return config.layer(stacked, indices[0])

        kinds: dict[Any, list[list[int]]] = {}
        for index in layers:
            layer = build(weights.unread(), [index])
            stacks = kinds.setdefault((jax.tree.structure(layer), index in in_ram), [[]])
            if stacks[-1] and not addressable(layer, len(stacks[-1]) + 1, weights.source.holding.backend):
                stacks.append([])
            stacks[-1].append(index)
        members = sorted(stack for stacks in kinds.values() for stack in stacks)
        self.kinds = nnx.List([build(weights, indices) for indices in members])
        # A round takes a run of each kind in turn: its start and end in the stack, and its start in the pool.
        rounds: list[list[tuple[int, int, int]]] = []
        last, kind_of = len(members), {index: kind for kind, indices in enumerate(members) for index in indices}
        for kind, group in itertools.groupby(layers, kind_of.__getitem__):
            run = list(group)
            if kind <= last:
                rounds.append([(0, 0, 0)] * len(members))
            start, last = members[kind].index(run[0]), kind
            rounds[-1][kind] = start, start + len(run), run[0] - layers.start
        self.rounds = tuple(map(tuple, rounds))

    def __call__(
        self, x: Float[Array, "rows hidden"], turns: Float[Array, "rows 2 pairs"], pool: Pool, rows: Rows
    ) -> Carried:
        def layer(kind: DecoderLayer, offset: Any, index: Int[Array, ""], carried: Carried) -> Carried:
            return _one_of(kind, index)(carried[0], turns, carried[1], index + offset, rows)

        def one_round(carried: Carried, runs: Any) -> tuple[Carried, None]:
            for kind, (start, end, in_pool) in zip(self.kinds, runs, strict=True):
                carried = lax.fori_loop(start, end, functools.partial(layer, kind, in_pool - start), carried)
            return carried, None

        # Only files that mix formats from layer to layer need several rounds.
        if len(self.rounds) == 1:
            return one_round((x, pool), self.rounds[0])[0]
        return lax.scan(one_round, (x, pool), jnp.asarray(np.array(self.rounds, np.int32)))[0]


def _one_of(kind: DecoderLayer, index: Int[Array, ""]) -> DecoderLayer:
    def pick(leaf: Matrix | Array) -> Matrix | Array:
        if isinstance(leaf, Matrix):
            return dataclasses.replace(leaf, layer=index)
        return lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False)

    layer: DecoderLayer = jax.tree.map(pick, kind, is_leaf=lambda node: isinstance(node, Matrix))
    return layer
