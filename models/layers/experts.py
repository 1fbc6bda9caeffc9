"""The mixture of experts that GLM and MiniMax share."""

from flax import nnx
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.kernels.experts import grouped_matmul, mix, route
from models.kernels.library import Live
from models.kernels.rowwise import swiglu
from models.layers.linear import Linear
from models.layers.mlp import Mlp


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
        self.gate = Linear(weights, hidden, {"gate": experts}, exact=True)
        self.bias = nnx.Param(weights.vector({bias: experts}))
        self.picks, self.normalise, self.scale = picks, normalise, scale

    def __call__(
        self, x: Float[Array, "rows hidden"], live: Live
    ) -> tuple[Int[Array, "rows picks"], Float[Array, "rows picks"]]:
        return route(self.gate(x, live), self.bias[...], self.picks, self.normalise, self.scale, live)


class Experts(nnx.Module):
    def __init__(self, weights: Weights, count: int, hidden: int, width: int, *, gate: str, up: str, down: str) -> None:
        self.gate_and_up = nnx.Param(weights.matrices(count, {f"{gate}.weight": width, f"{up}.weight": width}, hidden))
        self.down = nnx.Param(weights.matrices(count, {f"{down}.weight": hidden}, width))
        self.hidden, self.width = hidden, width

    def __call__(
        self, x: Float[Array, "rows hidden"], chosen: Int[Array, "rows picks"], live: Live
    ) -> Float[Array, "rows picks hidden"]:
        inner = swiglu(grouped_matmul(x[:, None], self.gate_and_up[...], chosen, 2 * self.width, live), live)
        return grouped_matmul(inner, self.down[...], chosen, self.hidden, live)


class MixtureOfExperts(nnx.Module):
    def __init__(self, router: Router, experts: Experts, shared: Mlp | None = None) -> None:
        self.router, self.experts, self.shared = router, experts, shared

    def __call__(self, x: Float[Array, "rows hidden"], live: Live) -> Float[Array, "rows hidden"]:
        chosen, weights = self.router(x, live)
        y = mix(self.experts(x, chosen, live), weights, live)
        return y if self.shared is None else y + self.shared(x, live)
