"""Adds the indexer of sparse attention to a call."""

import numpy as np
from jaxtyping import Array

from models.kernels.cuda.attention import describe_rows
from models.kernels.cuda.call import byte_offset
from models.kernels.cuda.layouts import INDEX_SIZE, ceil_div
from models.kernels.cuda.products import Arguments, Products
from models.kernels.operands import IndexWeights
from models.kernels.pool import Pool
from models.kernels.rows import AttentionMetadata, Selection
from models.limits import PAGE_SIZE
from models.quant.matrix import LayerIndex

WAVE_SCORES = 1 << 26  # That are kept at once.
SCORING_BLOCKS = 1024  # Of threads, which is enough to fill a card.
SPAN_POSITIONS = 128  # The fewest that are worth a block of threads.


def select(
    products: Products,
    queries: Array,
    key: Array,
    weights: IndexWeights,
    keys: Pool,
    layer: LayerIndex,
    metadata: AttentionMetadata,
) -> tuple[Selection, Pool]:
    call = products.call
    sparsity = weights.sparsity
    rows = products.rows
    arrays = [call.update(array).plus(byte_offset(array, layer * keys.pages)) for array in keys.arrays]
    cache: Arguments = {"kv": arrays[0], "kv_scales": arrays[1] if keys.scaled else None, "kv_heads": keys.shape.heads}
    stored: Arguments = {
        **cache,
        "queries": call.new(np.uint16, rows, sparsity.heads, INDEX_SIZE),
        "heads": sparsity.heads,
    }
    call.launch(
        "store_index",
        **describe_rows(metadata.rows),
        **stored,
        cos_sin=metadata.cos_sin,
        pairs=metadata.cos_sin.shape[2],
        padded=INDEX_SIZE,
        scale=1.0,
        index_queries=queries,
        keys=key,
        gates=call.read(key).plus((sparsity.size + sparsity.heads) * key.dtype.itemsize) if weights.pool_bias else None,
        key_stride=key.shape[1],
        size=sparsity.size,
        query_gain=products.vector(weights.query_norm.gain) if weights.query_norm else None,
        key_gain=products.vector(weights.key_norm.gain),
        key_bias=products.vector(weights.key_bias) if weights.key_bias else None,
        epsilon=weights.key_norm.epsilon,
        interleaved=weights.interleaved,
    )
    if weights.pool_bias:
        call.launch(
            "pool_index",
            **describe_rows(metadata.rows),
            **cache,
            padded=INDEX_SIZE,
            first_visible=metadata.first_visible,
            pool=sparsity.pool,
            size=sparsity.size,
            bias=products.vector(weights.pool_bias),
        )

    # A draft head's rows may lie past the lane's pages.
    positions = metadata.rows.block_tables.shape[1] * PAGE_SIZE + metadata.rows.ancestors.shape[1]
    most_blocks = ceil_div(positions, sparsity.block * sparsity.pool)
    wave_rows = max(min(WAVE_SCORES // (sparsity.selections * most_blocks), rows), 1)
    scores = call.new(np.float32, wave_rows, sparsity.selections, most_blocks)
    blocks = call.new(np.int32, rows, sparsity.selections, sparsity.listed)
    lengths = call.new(np.int32, rows)
    head_weights = None if sparsity.by_head else call.read(key).plus(sparsity.size * key.dtype.itemsize)
    for first in range(0, rows, wave_rows):
        wave: Arguments = {
            **describe_rows(metadata.rows),
            "first_visible": metadata.first_visible,
            "first_row": first,
            "wave_rows": min(wave_rows, rows - first),
            "selections": sparsity.selections,
            "top_k": sparsity.top_k // sparsity.pool,
            "block": sparsity.block,
            "local": sparsity.local,
            "pool": sparsity.pool,
            "scores": scores,
            "most_blocks": most_blocks,
        }
        spans = min(ceil_div(SCORING_BLOCKS, wave_rows), ceil_div(positions, SPAN_POSITIONS * sparsity.pool))
        call.launch("score_index", **wave, **stored, head_weights=head_weights, weight_stride=key.shape[1], spans=spans)
        call.launch("pick_blocks", **wave, selected_blocks=blocks, selected_lengths=lengths)
    results = call.run(blocks, lengths, *arrays)
    return Selection(results[0], results[1], sparsity.block), keys.holding(results[2:])
