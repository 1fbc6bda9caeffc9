"""Small computations that give the same result on any back end: the start-up checks, and the tests' too."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from models.cache import KvShape, Sparsity
from models.kernels.interface import Kernels
from models.kernels.operands import IndexWeights, LatentWeights, MlpWeights, Norm, QkNorms, RouterWeights
from models.kernels.pool import Moves, Pool
from models.kernels.rows import AttentionMetadata, Rows, Selection
from models.kernels.sampling import SETTINGS, Lanes
from models.limits import MAX_BRANCH, PAGE_SIZE
from models.quant.formats import BF16, F32, Format
from models.quant.matrix import Matrix, Vector
from models.quant.random import random_tensor
from models.quant.tensor import Tensor

Case = Callable[[Kernels], Array]
OPEN_GATE = 4096.0  # Even a sixteenth of it, as a lead in a softmax, leaves the others exactly nothing.


def stacked(kernels: Kernels, tensors: Sequence[Tensor], members: int = 1) -> Matrix:
    """The tensors as a stack of NumPy planes, in this back end's layout."""
    form = tensors[0].format
    abstract = Matrix.abstract(
        form,
        kernels.weight_layout(form),
        inputs=tensors[0].inputs,
        outputs=len(tensors[0].planes["codes"]),
        layers=len(tensors) // members,
        members=members,
    )
    planes: dict[str, Any] = {name: np.zeros(plane.shape, plane.dtype) for name, plane in abstract.planes.items()}
    for member, tensor in enumerate(tensors):
        for name, lines in tensor.planes.items():
            abstract.place(name, lines, planes[name][member])
    return dataclasses.replace(abstract, planes=planes)


class Drawn:
    """Seeded operands. Weights are the second layer of a stack of two."""

    def __init__(self, kernels: Kernels) -> None:
        self.generator = np.random.default_rng(0)
        self._kernels = kernels

    def normal(self, *shape: int) -> Array:
        return _opaque(self.generator.standard_normal(shape, np.float32))

    def vector(self, size: int) -> Vector:
        return Vector(self.normal(2, size) * 0.3, layer=1)

    def norm(self, size: int) -> Norm:
        return Norm(Vector(1 + self.normal(2, size) * 0.3, layer=1), epsilon=1e-5)

    def matrix(self, form: Format, inputs: int, outputs: int, members: int = 1) -> Matrix:
        tensors = [random_tensor(form.cut(inputs), outputs, inputs, self.generator) for _ in range(2 * members)]
        matrix = stacked(self._kernels, tensors, members)
        return dataclasses.replace(matrix, planes=_opaque(matrix.planes), layer=1)

    def mlp(self, form: Format, hidden: int, width: int, members: int = 1) -> MlpWeights:
        return MlpWeights((self.matrix(form, hidden, 2 * width, members),), self.matrix(form, width, hidden, members))


def linear_case(form: Format, rows: int = 5, padding: int = 3, inputs: int = 256, outputs: int = 128) -> Case:
    """A bare product, and one with every option."""

    def case(kernels: Kernels) -> Array:
        drawn = Drawn(kernels)
        live = jnp.int32(rows)
        x = drawn.normal(rows + padding, inputs)
        matrices = [drawn.matrix(form, inputs, outputs)]
        residual = drawn.normal(len(x), outputs)
        y = kernels.linear(x, matrices, live, norm=drawn.norm(inputs), bias=drawn.vector(outputs), residual=residual)
        return jnp.concatenate([kernels.linear(x, matrices, live), y], axis=1)[:rows]

    return case


def moe_case(
    form: Format, rows: int = 5, padding: int = 3, hidden: int = 256, width: int = 128, shared_width: int = 0
) -> Case:
    """Four experts beside a shared one. The first of the four is held elsewhere."""

    def case(kernels: Kernels) -> Array:
        drawn = Drawn(kernels)
        x = drawn.normal(rows + padding, hidden)
        y = kernels.moe(
            x,
            RouterWeights(drawn.matrix(F32, hidden, 4), drawn.vector(4), top_k=2, scale=2.5),
            drawn.mlp(form, hidden, width, members=3),
            jnp.int32(rows),
            norm=drawn.norm(hidden),
            shared=drawn.mlp(form, hidden, shared_width or width),
            residual=x / 4,
            first_expert=jnp.int32(1),
        )
        return y[:rows]

    return case


class Row(NamedTuple):
    position: int
    lane: int
    ancestors: tuple[int, ...] = ()  # The slots of those outside its pages, ending with its own.


def attention_case(
    shape: KvShape, dtype: str, context: int = 40, group: int = 6, window: int = 0, sparsity: Sparsity | None = None
) -> Case:
    """In the second layer of a pool: one lane's prompt; its next rows, beside another lane's small tree; and, once
    that tree's branch has been moved home, one more row. With a `window`, a row attends to only so many positions.
    A pooled indexer has no such window, and there any but 0 hides position 0 from later rows, as in a draft head.
    """
    pages = context // PAGE_SIZE + 2
    block_tables = np.random.default_rng(0).permutation(2 * pages).reshape(2, pages).astype(np.int32)
    spare = 2 * pages * PAGE_SIZE
    home = int(block_tables[1, 0]) * PAGE_SIZE
    prompt = [Row(position, 0) for position in range(context)]
    chain = [Row(context + step, 0) for step in range(3)]
    tree = [Row(0, 1), Row(1, 1), Row(1, 1, (spare + 5,)), Row(2, 1, (spare + 5, spare + 1))]
    moves = np.array([(spare + 5, home + 1), (spare + 1, home + 2), (0, 0)], np.int32)

    def case(kernels: Kernels) -> Array:
        drawn = Drawn(kernels)
        attend = _attention(kernels, drawn, shape, group, window, sparsity)
        shapes = [shape, sparsity.key_shape] if sparsity else [shape]
        pools = [kernels.pool_shapes(each, dtype, layers=2, pages=2 * pages + 1).zeros() for each in shapes]
        first, pools = attend(rows_of(prompt, block_tables, padding=1), pools)
        second, pools = attend(rows_of(chain + tree, block_tables, padding=1), pools)
        pools = [kernels.move_kv(pool, Moves(jnp.int32(2), _opaque(moves))) for pool in pools]
        third, pools = attend(rows_of([Row(3, 1)], block_tables, padding=0), pools)
        return jnp.concatenate([first[:-1], second[:-1], third])

    return case


def _attention(
    kernels: Kernels, drawn: Drawn, shape: KvShape, group: int, window: int, sparsity: Sparsity | None
) -> Callable[[Rows, list[Pool]], tuple[Array, list[Pool]]]:
    heads = group * shape.heads
    pairs = (shape.size - shape.latent) // 2 if shape.latent else max(shape.size // 4, 1)
    frequencies = np.geomspace(1, 1e-3, pairs, dtype=np.float32)
    if shape.latent:
        weights = LatentWeights(
            query_norm=drawn.norm(32),
            queries=drawn.matrix(BF16, 32, heads * (32 + 2 * pairs)),
            latent_norm=drawn.norm(shape.latent),
            keys=drawn.matrix(BF16, 32, shape.latent, heads),
            values=drawn.matrix(BF16, shape.latent, 32, heads),
        )
    else:
        norms = QkNorms(drawn.norm(heads * shape.size), drawn.norm(shape.size))

    def attend(rows: Rows, pools: list[Pool]) -> tuple[Array, list[Pool]]:
        pool, *keys = pools
        metadata = kernels.attention_metadata(_opaque(rows), frequencies, shape, heads)
        if window:
            is_pooled = sparsity and sparsity.pool > 1
            firsts = np.minimum(rows.positions, 1) if is_pooled else np.maximum(rows.positions + 1 - window, 0)
            metadata = dataclasses.replace(metadata, first_visible=_opaque(firsts))
        if sparsity:
            selection, keys[0] = _select(kernels, drawn, sparsity, keys[0], metadata)
            metadata = dataclasses.replace(metadata, selection=selection)
        scale = shape.size**-0.5
        if shape.latent:
            compressed = drawn.normal(len(rows.positions), 32 + shape.size)
            y, pool = kernels.latent_attention(compressed, weights, pool, 1, metadata, scale)
        else:
            qkv = drawn.normal(len(rows.positions), (heads + shape.entries) * shape.size)
            y, pool = kernels.grouped_attention(qkv, norms, pool, 1, metadata, scale)
        return y, [pool, *keys]

    return attend


def shrunk(sparsity: Sparsity) -> Sparsity:
    """An indexer like this one, that must choose within a case's short context."""
    if sparsity.by_head:
        return sparsity._replace(top_k=3, block=PAGE_SIZE, local=1)
    return sparsity._replace(top_k=40 // sparsity.pool * sparsity.pool)


def _select(
    kernels: Kernels, drawn: Drawn, sparsity: Sparsity, keys: Pool, metadata: AttentionMetadata
) -> tuple[Selection, Pool]:
    """Rounding must not change the selection. So the first features are zero, and RoPE does nothing; a key is one of
    a few vectors, whose scores are far apart; and equal keys tie exactly. With pooling, the gates and their bias give
    all the weight in a group to one of its keys.
    """
    count = len(metadata.rows.positions)
    size = sparsity.size
    wanted = np.zeros(size, np.float32)
    wanted[-4:-2] = 1, -1
    other = np.roll(wanted, 2)
    slopes = drawn.generator.integers(1, 9, (count, 1)) ** 2 // 16 / 4
    key = (other + slopes * wanted).astype(np.float32)
    signs = drawn.generator.choice([1, 1, -1], (count, sparsity.heads, 1)).astype(np.float32)
    if not sparsity.by_head:
        key = np.column_stack([key, np.repeat(signs[:, 0], sparsity.heads, axis=1)])
    norm = Norm(Vector(_opaque(np.ones((2, size), np.float32)), layer=1), epsilon=1e-6)
    bias = None if sparsity.by_head else Vector(_opaque(np.zeros((2, size), np.float32)), layer=1)
    weights = IndexWeights(norm if sparsity.by_head else None, norm, bias, sparsity, interleaved=not sparsity.by_head)
    if sparsity.pool > 1:
        gates = drawn.generator.integers(0, 2, (count, 1)) * np.full(size, OPEN_GATE)
        key = np.column_stack([key, gates.astype(np.float32)])
        by_place = np.roll(np.arange(sparsity.pool, dtype=np.float32), 1) * (OPEN_GATE / sparsity.pool)
        pool_bias = np.stack([-by_place, by_place]).repeat(size, axis=1)
        weights = dataclasses.replace(weights, pool_bias=Vector(_opaque(pool_bias), layer=1))
    return kernels.select(_opaque((signs * wanted).reshape(count, -1)), _opaque(key), weights, keys, 1, metadata)


def rows_of(window: Sequence[Row], block_tables: np.ndarray, padding: int) -> Rows:
    """In NumPy arrays."""
    columns = np.zeros((3, len(window) + padding), np.int32)
    ancestors = np.zeros((len(window) + padding, MAX_BRANCH), np.int32)
    for index, row in enumerate(window):
        columns[:, index] = row.position, row.lane, row.position + 1 - len(row.ancestors)
        ancestors[index, : len(row.ancestors)] = row.ancestors
    arrays: list[Any] = [np.int32(len(window)), *columns, ancestors, block_tables]
    return Rows(*arrays)


def sampler_case(kernels: Kernels) -> Array:
    """A norm, and then two rows sampled under top-k and top-p."""
    drawn = Drawn(kernels)
    vocabulary = 52
    logits = kernels.rms_norm(drawn.normal(2, vocabulary), drawn.norm(vocabulary), jnp.int32(2))
    settings = np.zeros(2, SETTINGS)
    for name, value in {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1, "logprobs": 1}.items():
        settings[name] = value
    settings["key_low"] = 7, 8
    no_biases = jnp.zeros((2, 1), jnp.int32)
    lanes = Lanes(_opaque(settings.view(np.uint32).reshape(2, -1)), no_biases, no_biases.astype(jnp.float32))
    rows = _opaque(rows_of([Row(0, 0), Row(1, 1)], np.zeros((2, 1), np.int32), padding=0))
    sampled = kernels.sample(logits, lanes, jnp.zeros(PAGE_SIZE, jnp.int32), rows)
    return jnp.column_stack([sampled.tokens, sampled.alternatives, sampled.confidences, sampled.top_logprobs])


def _opaque(tree: Any) -> Any:
    """Behind a barrier, the compiler does not work the whole case out itself."""
    return jax.lax.optimization_barrier(tree)
