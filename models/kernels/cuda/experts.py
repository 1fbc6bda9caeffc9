"""Adds a mixture of experts to a call."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from models.kernels.cuda.call import Argument, Pointer
from models.kernels.cuda.products import TILE_LINES, Lines, Products, Tiling
from models.kernels.operands import MlpWeights, RouterWeights

TILE_WORDS = 4  # `Tile` in the CUDA.


class Picks(NamedTuple):
    chosen: Pointer
    weights: Pointer


def route(products: Products, lines: Lines, router: RouterWeights, held_experts: int, **more: Argument) -> Picks:
    call = products.call
    rows = products.rows
    experts = router.matrix.outputs
    picks = Picks(call.new(np.int32, rows, router.top_k), call.new(np.float32, rows, router.top_k))
    call.launch(
        "route_1" if rows <= products.tuning.routed_alone_rows else "route_8",
        **products.describe(lines),
        live=products.live,
        rows=rows,
        matrix=products.plane(router.matrix, "codes"),
        bias=None if router.bias is None else products.vector(router.bias),
        experts=experts,
        top_k=router.top_k,
        normalise=router.normalise,
        scale=router.scale,
        held_experts=held_experts,
        scores=call.new(np.float32, rows, experts),
        chosen=picks.chosen,
        weights=picks.weights,
        **more,
    )
    return picks


def moe(
    products: Products,
    lines: Lines,
    router: RouterWeights,
    experts: MlpWeights,
    *,
    shared: MlpWeights | None,
    residual: Array | None,
    first_expert: Int[Array, ""] | None,
) -> Pointer:
    call = products.call
    top_k = router.top_k
    held = experts.down.members
    packed = products.new_packed(1, lines.size)
    if products.rows == 1:  # No two picks have the same expert, so the router can write their tiles itself.
        tiles = call.new(np.int32, top_k, TILE_WORDS)
        picks = route(products, lines, router, held, first_expert=first_expert, packed=packed, tiles=tiles)
        tiling = Tiling(top_k, TILE_LINES[0], {"tiles": tiles, "tile_count": top_k})
    else:
        picks = route(products, lines, router, held, first_expert=first_expert, packed=packed)
        tiling = _group_picks(products, picks, router, held)

    outputs = products.mlp({"packed": packed}, experts, tiling)
    shared_outputs = products.mlp({"packed": packed}, shared, products.dense()) if shared else None
    y = call.new(np.float32, products.rows, lines.size)
    call.launch(
        "mix_experts",
        live=products.live,
        rows=products.rows,
        hidden=lines.size,
        top_k=top_k,
        chosen=picks.chosen,
        weights=picks.weights,
        outputs=outputs,
        shared=shared_outputs,
        residual=residual,
        y=y,
    )
    return y


def _group_picks(products: Products, picks: Picks, router: RouterWeights, held: int) -> Tiling:
    count = products.rows * router.top_k
    average = count / router.matrix.outputs
    if average <= products.tuning.few_picks or products.rows <= TILE_LINES[0]:
        tile_lines = TILE_LINES[0]
    else:
        tile_lines = TILE_LINES[1] if average <= products.tuning.streamed_picks else TILE_LINES[2]
    tile_count = min(count, held + count // tile_lines)  # Each expert has at most one tile that is not full.
    arguments: dict[str, Argument] = {
        "tile_count": tile_count,
        "tiles": products.call.new(np.int32, tile_count, TILE_WORDS),
        "order": products.call.new(np.int32, count),
    }
    products.call.launch(
        "group_picks",
        live=products.live,
        chosen=picks.chosen,
        top_k=router.top_k,
        experts=held,
        tile_lines=tile_lines,
        **arguments,
    )
    return Tiling(router.top_k, tile_lines, arguments)
