"""DFlash 2's convolutions, which mix each row of a block with those just before it, around each half of a layer."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from models.checkpoint.weights import Weights
from models.heads.config import DFlashConfig
from models.kernels.interface import Hidden, KernelContext
from models.layers.linear import Linear

SIDES = 2  # Before the half, and after it.


class Convolutions(nnx.Module):
    """A tap's weight is a fixed one for each channel, plus one for each group of channels that the row itself gives."""

    def __init__(self, weights: Weights, config: DFlashConfig, block_size: int) -> None:
        hidden = config.hidden_size
        self.block_size = block_size
        self.taps = config.conv_kernel_size
        self.groups = hidden // config.conv_group_size
        self.fixed = nnx.data(weights.vector({"base_kernel": SIDES * self.taps * hidden}))
        self.varying = Linear(weights, hidden, {"kernel_projection": SIDES * self.taps * self.groups})

    def prepare(self, normed: Hidden, context: KernelContext) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        """For whole blocks. Returns the half's input, and the convolution of its output."""
        fixed = self.fixed.current.reshape(SIDES, self.taps, self.groups, -1)
        varying = self.varying(normed, context).reshape(-1, self.block_size, SIDES, self.taps, self.groups, 1)
        weights = fixed + varying
        return _convolve(normed, weights[:, :, 0]), lambda output: _convolve(output, weights[:, :, 1])


def _convolve(x: Hidden, weights: Float[Array, "blocks block_size taps groups group_size"]) -> Hidden:
    """Tap t reads the row t places earlier, and zeros before its block's first."""
    blocks, size, taps, *channels = weights.shape
    padded = jnp.pad(x.reshape(blocks, size, *channels), ((0, 0), (taps, 0), (0, 0), (0, 0)))
    total = weights[:, :, 0] * padded[:, taps:]
    for tap in range(1, taps):
        total += weights[:, :, tap] * padded[:, taps - tap : -tap]
    return total.reshape(x.shape)
