"""How states from several depths reach a head on the last stage, when those depths lie on different hosts.

Such a head begins with one linear map, `fc`, of the states side by side. So each stage multiplies its own states by
their columns of `fc`, and passes on one *running sum*, which is no wider than the head however many states it reads.
"""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.kernels.interface import Hidden, KernelContext
from models.kernels.operands import Norm
from models.sharding import Cut

RunningSum = Float[Array, "rows width"]
StateNorm = Literal["none", "each", "together"]


class Tap(nnx.Module):
    """One stage's part in collecting the states at `boundaries`, which ascend."""

    normed_end = True  # Whether the state after the last layer is taken after the trunk's final norm.

    def __init__(self, boundaries: Sequence[int], layers: range, depth: int, width: int) -> None:
        end = layers.stop + 1 if layers.stop == depth else layers.stop  # The last stage has the final state too.
        self.places = tuple(place for place, boundary in enumerate(boundaries) if layers.start <= boundary < end)
        self.boundaries = tuple(boundaries[place] for place in self.places)
        self.width = width
        self.width_in = width if boundaries[0] < layers.start else 0
        self.width_out = width if boundaries[0] < end else 0

    def add(self, total: RunningSum, states: Sequence[Hidden], context: KernelContext) -> RunningSum:
        """`states` are those of this stage's own boundaries."""
        raise NotImplementedError

    def finish(self, total: RunningSum) -> Array:
        """On the last stage."""
        return total


class Recorder(Tap):
    """For training a head, which needs the states themselves: each has its own columns of the sum."""

    def __init__(self, boundaries: Sequence[int], layers: range, depth: int, hidden: int) -> None:
        super().__init__(boundaries, layers, depth, width=len(boundaries) * hidden)

    def add(self, total: RunningSum, states: Sequence[Hidden], context: KernelContext) -> RunningSum:
        for place, state in zip(self.places, states, strict=True):
            total = lax.dynamic_update_slice_in_dim(total, state, place * state.shape[1], axis=1)
        return total


class Projection(Tap):
    """A norm of all the states `together` needs one more column: the root of the mean of their squares so far."""

    def __init__(
        self,
        weights: Weights,
        boundaries: Sequence[int],
        layers: range,
        *,
        depth: int,
        inputs: int,
        outputs: int,
        norm: StateNorm,
        epsilon: float,
        normed_end: bool,
    ) -> None:
        """`inputs` is the width of one state."""
        super().__init__(boundaries, layers, depth, width=outputs + 1 if norm == "together" else outputs)
        self.norm = norm
        self.normed_end = normed_end
        self.epsilon = epsilon
        self.all_inputs = len(boundaries) * inputs
        cuts = [Cut(len(boundaries), place, place + 1).times(inputs) for place in self.places]
        self.matrices = nnx.data([weights.matrices([{"fc.weight": outputs}], cut, "high") for cut in cuts])
        gains = []
        if norm == "each":
            gains = [weights.vector({f"fc_norm.{place}.weight": inputs}) for place in self.places]
        elif norm == "together":
            gains = [weights.vector({"input_norm.weight": cut}) for cut in cuts]
        self.gains = nnx.data(gains)

    def add(self, total: RunningSum, states: Sequence[Hidden], context: KernelContext) -> RunningSum:
        kernels = context.kernels
        live = context.live
        if self.norm != "together":
            for index, state in enumerate(states):
                norm = Norm(self.gains[index], self.epsilon) if self.gains else None
                total = kernels.linear(state, self.matrices[index], live, norm=norm, residual=total)
            return total

        projected = total[:, :-1]
        mean_square = jnp.square(total[:, -1:])
        for state, matrices, gain in zip(states, self.matrices, self.gains, strict=True):
            projected = kernels.linear(state * gain.current, matrices, live, residual=projected)
            mean_square += jnp.square(state).sum(axis=1, keepdims=True) / self.all_inputs
        return jnp.concatenate([projected, jnp.sqrt(mean_square)], axis=1)

    def finish(self, total: RunningSum) -> Array:
        if self.norm != "together":
            return total
        return total[:, :-1] * lax.rsqrt(jnp.square(total[:, -1:]) + self.epsilon)
