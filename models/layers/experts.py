"""The mixture of experts that GLM and MiniMax share."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.kernels.backend import Live
from models.kernels.experts import mix, route
from models.kernels.formats import WORD
from models.kernels.matmul import grouped_matmul
from models.kernels.rowwise import swiglu
from models.layers.linear import Linear
from models.layers.mlp import Mlp
from models.sharding import MESH_AXIS, Cut


class Router(nnx.Module):
    """Always float32: experts are often near a tie, and rounding would choose others."""

    def __init__(
        self,
        weights: Weights,
        *,
        bias: str,
        hidden: int,
        experts: int,
        picks: int,
        normalise: bool = True,
        scale: float = 1.0,
    ) -> None:
        self.gate = Linear(weights, hidden, {"gate": experts}, care="exact")
        self.bias = nnx.Param(weights.vector({bias: experts}))
        self.picks, self.normalise, self.scale = picks, normalise, scale

    def __call__(
        self, x: Float[Array, "rows hidden"], live: Live
    ) -> tuple[Int[Array, "rows picks"], Float[Array, "rows picks"]]:
        return route(self.gate(x, live), self.bias[...], self.picks, self.normalise, self.scale, live)


class Experts(nnx.Module):
    """A device has a slice of every expert, which shares the load evenly; or whole ones, if that cuts a block."""

    def __init__(self, weights: Weights, count: int, hidden: int, width: int, *, gate: str, up: str, down: str) -> None:
        block = weights.format(f"0.{down}.weight", hidden, width).block
        tile = math.gcd(width, 128) if not block or weights.source.holding.backend.platform == "tpu" else WORD
        inner = weights.shard.cut("width", width, math.lcm(tile, block if 0 < block < width else 1))
        own = Cut.of(count) if inner.partial else weights.shard.cut("experts", count)
        self.partial, self.count, self.by_expert = inner.partial or own.partial, own.length, own.partial
        members = [{f"{n}.{gate}.weight": inner, f"{n}.{up}.weight": inner} for n in own.span]
        gate_and_up = weights.matrices(members, hidden, in_ram=weights.in_ram)
        (back,) = weights.matrices([{f"{n}.{down}.weight": hidden} for n in own.span], inner, in_ram=weights.in_ram)
        self.ram = weights.source.holding.ram if weights.in_ram else None
        if weights.in_ram:
            self.ticket = nnx.Variable(weights.source.tickets(gate_and_up, back, weights.stacked))
        else:
            self.gate_and_up, self.down = nnx.data(gate_and_up), nnx.data(back)

    def share(
        self,
        x: Float[Array, "rows hidden"],
        chosen: Int[Array, "rows picks"],
        weights: Float[Array, "rows picks"],
        live: Live,
    ) -> Float[Array, "rows hidden"]:
        """This device's part of the mixture."""
        if self.by_expert:
            chosen = jnp.where(chosen // self.count == lax.axis_index(MESH_AXIS), chosen % self.count, -1)
        if self.ram:
            return self.ram(self.ticket[...], x, chosen, weights, live)
        both = jnp.concatenate(
            [grouped_matmul(x[:, None], matrix, chosen, live) for matrix in self.gate_and_up], axis=2
        )
        return mix(grouped_matmul(swiglu(both, live), self.down, chosen, live), weights, live)


class MixtureOfExperts(nnx.Module):
    def __init__(self, router: Router, experts: Experts, shared: Mlp | None = None) -> None:
        self.router, self.experts, self.shared = router, experts, shared

    def __call__(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows hidden"]:
        y = self.experts.share(x, *self.router(x, live), live)
        if self.shared is not None and self.shared.down.partial and self.experts.partial:
            return lax.psum(y + self.shared.share(x, live), MESH_AXIS)
        y = lax.psum(y, MESH_AXIS) if self.experts.partial else y
        return y if self.shared is None else y + self.shared(x, live)
