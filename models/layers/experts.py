"""The mixture of experts that the families share."""

import functools
import math
from typing import Any

from flax import nnx
from jax import lax

from models.checkpoint.weights import Weights
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import PLAIN_GATING, Gating, MlpWeights, Norm, RouterWeights
from models.layers.mlp import Mlp
from models.sharding import MESH_AXIS, Cut


def load_router(
    weights: Weights, *, bias: str, hidden: int, experts: int, top_k: int, normalise: bool = True, scale: float = 1.0
) -> RouterWeights:
    (matrix,) = weights.matrices([{"gate.weight": experts}], hidden, "exact")
    return RouterWeights(matrix, weights.vector({bias: experts}), top_k=top_k, normalise=normalise, scale=scale)


def load_softmax_router(weights: Weights, *, hidden: int, experts: int, top_k: int, normalise: bool) -> RouterWeights:
    (matrix,) = weights.matrices([{"weight": experts}], hidden, "exact")
    return RouterWeights(matrix, bias=None, top_k=top_k, normalise=normalise)


class Experts(nnx.Module):
    """A device has a slice of every expert, which shares the load evenly; or whole ones, if that cuts a block."""

    def __init__(
        self,
        weights: Weights,
        count: int,
        hidden: int,
        width: int,
        *,
        gate: str = "gate_proj",
        up: str = "up_proj",
        down: str = "down_proj",
        gating: Gating = PLAIN_GATING,
    ) -> None:
        form = weights.format(f"0.{down}.weight", hidden, width)
        unit = weights.kernels.expert_width_unit(form, width)
        if 0 < form.block < width:
            unit = math.lcm(unit, form.block)
        inner = weights.shard.cut("width", width, unit)
        own = Cut.of(count) if inner.partial else weights.shard.cut("experts", count)
        self.count = own.length
        self.by_expert = own.partial
        self.partial = inner.partial or own.partial

        gates_and_ups = [{f"{expert}.{gate}.weight": inner, f"{expert}.{up}.weight": inner} for expert in own.span]
        downs = [{f"{expert}.{down}.weight": hidden} for expert in own.span]
        loaded = MlpWeights(
            gate_up=weights.matrices(gates_and_ups, hidden, offloaded=weights.offloads_experts),
            down=weights.matrices(downs, inner, offloaded=weights.offloads_experts)[0],
            gating=gating,
        )
        self.offload = weights.source.config.offload if weights.offloads_experts else None
        self.weights: Any = nnx.data(weights.offloaded(loaded) if self.offload else loaded)


class MixtureOfExperts(nnx.Module):
    def __init__(self, router: RouterWeights, experts: Experts, shared: Mlp | None = None) -> None:
        self.router = nnx.data(router)
        self.experts = experts
        self.shared = shared

    def __call__(self, x: Hidden, norm: Norm, context: KernelContext, residual: Hidden | None) -> Hidden:
        """residual + moe(norm(x))."""
        shared = self.shared
        partial = self.experts.partial
        # The shared expert is added with the routed ones, unless only one of the two is cut among devices.
        joins = shared if shared is not None and shared.partial == partial else None
        if shared is not None and joins is None:
            residual = shared(x, norm, context, residual)
        if not partial:
            return self._device_share(x, norm, context, joins, residual)
        y: Hidden = lax.psum(self._device_share(x, norm, context, joins, None), MESH_AXIS)
        return y if residual is None else residual + y

    def _device_share(
        self, x: Hidden, norm: Norm, context: KernelContext, shared: Mlp | None, residual: Hidden | None
    ) -> Hidden:
        experts = self.experts
        kernels = context.kernels
        moe = functools.partial(kernels.moe, x, self.router, experts.weights)
        if experts.offload:
            moe = functools.partial(
                kernels.offloaded_moe, x, self.router, experts.weights, experts.offload, streamed=context.streamed
            )
        return moe(
            context.live,
            norm=norm,
            shared=None if shared is None else shared.weights,
            residual=residual,
            first_expert=lax.axis_index(MESH_AXIS) * experts.count if experts.by_expert else None,
        )
