"""An EAGLE-3 head that is useful after minutes, not days.

In EAGLE-3 the newest token reaches the residual stream only through attention, which a new head is slow to learn. So
most of this head's attention heads are *self heads*, which attend only to their own row. Together they are one linear
map of the token and the state, called `join` here, which least squares can solve in advance. `export.py` writes them
out as ordinary attention. The other heads attend to the context, and are learnt.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from engine.training.export import ExportLayout, save_speculators
from engine.training.least_squares import LeastSquares, normalised, sample_lines
from engine.training.rollout import Tensors, attend
from engine.training.store import StateStore
from engine.training.teacher import Teacher, TrainingBatch
from models.checkpoint.checkpoint import Checkpoint
from models.config import Rope
from models.kernels.reference.attention import cos_sin, rotate

WIDTH = 2  # Of the MLP, in hidden sizes.
SPREAD = 0.3  # Of a new matrix's outputs, for inputs of unit spread.
ROPE_THETA = 1e6
EPSILON = 1e-6


class Solved(NamedTuple):
    input_scale: np.ndarray  # Brings each feature of the three states to one size.
    fc: np.ndarray
    join: np.ndarray


class Eagle3Recipe:
    def __init__(self, trunk: Checkpoint, boundaries: Sequence[int], teacher: Teacher, store: StateStore) -> None:
        hidden = trunk.config.hidden_size
        self.is_new = True
        self.peak_rate = 6e-4
        self._trunk = trunk
        self._teacher = teacher
        self._layout = layout = _layout_for(hidden, boundaries)
        choose = np.random.default_rng(0)

        def drawn(outputs: int, inputs: int) -> np.ndarray:
            return choose.normal(0, SPREAD * inputs**-0.5, (outputs, inputs))

        solved = _solve(teacher, store)
        context = layout.context_heads * layout.head_size
        tensors = {
            "fc": solved.fc,
            "token_norm": np.ones(hidden),
            "state_norm": np.ones(hidden),
            "join": solved.join,
            "qkv": drawn(3 * context, 2 * hidden),
            "out": np.zeros((hidden, context)),
            "mlp_norm": np.ones(hidden),
            "gate_up": drawn(2 * WIDTH * hidden, hidden),
            "down": np.zeros((hidden, WIDTH * hidden)),
            "final_norm": teacher.final_gain,
        }
        self.tensors: Tensors = {name: jnp.array(values, jnp.float32) for name, values in tensors.items()}
        self.frozen: Tensors = {"input_scale": jnp.array(solved.input_scale, jnp.float32)}

    def rollout(
        self, tensors: Tensors, batch: TrainingBatch, batches: Sequence[int]
    ) -> list[Float[Array, "_ length hidden"]]:
        length = batch.positions.shape[1]
        size = self._layout.head_size
        frequencies = jnp.asarray(Rope(rope_theta=ROPE_THETA, partial_rotary_factor=1).frequencies(size))
        x = (batch.boundary_states[:, :length] * tensors["input_scale"]) @ tensors["fc"].T
        states = []
        keys = []
        values = []
        for step, count in enumerate(batches):
            x = _norm(x[:count], tensors["state_norm"])
            embedded = _norm(batch.embedded[:count, step : step + length], tensors["token_norm"])
            both = jnp.concatenate([embedded, x], axis=-1)
            q, k, v = jnp.split((both @ tensors["qkv"].T).reshape(count * length, -1, size), 3, axis=1)
            angles = cos_sin(batch.positions[:count].ravel() + step, frequencies)
            queries = _heads_first(rotate(q, angles), count) * size**-0.5
            keys.append(_heads_first(rotate(k, angles), count))
            values.append(_heads_first(v, count))
            attended = attend(
                queries[:, :, None],
                [each[:count] for each in keys],
                [each[:count] for each in values],
                batch.visible[:count],
            )
            attended = attended[:, :, 0].swapaxes(1, 2).reshape(count, length, -1)
            x = x + both @ tensors["join"].T + attended @ tensors["out"].T
            gate, up = jnp.split(_norm(x, tensors["mlp_norm"]) @ tensors["gate_up"].T, 2, axis=-1)
            x = x + (jax.nn.silu(gate) * up) @ tensors["down"].T
            states.append(_norm(x, tensors["final_norm"]))
        return states

    def save(self, out: Path, tensors: Tensors, drafted: np.ndarray, agreement: list[float]) -> None:
        trained = jax.device_get({**self.frozen, **tensors})
        save_speculators(out, self._trunk, self._layout, trained, self._teacher, drafted, agreement)


def _layout_for(hidden: int, boundaries: Sequence[int]) -> ExportLayout:
    size = 128 if hidden > 1024 else 64
    self_heads = -(-hidden // size)
    # transformers wants the number of heads to divide the hidden size.
    fewest = self_heads + max(self_heads // 4, 1)
    heads = next(count for count in itertools.count(fewest) if hidden % count == 0)
    return ExportLayout(tuple(boundaries), size, self_heads, heads - self_heads, ROPE_THETA, EPSILON)


def _solve(teacher: Teacher, store: StateStore) -> Solved:
    """`fc` starts as the best guess at the trunk's final state, and `join` as the best step from that to the next."""
    hidden = len(teacher.final_gain)
    squares = [np.square(lines.states[:, hidden:][lines.replied]).mean(axis=0) for lines in sample_lines(store)]
    input_scale = 1 / np.sqrt(np.mean(squares, axis=0) + EPSILON)

    to_final = LeastSquares()
    for lines in sample_lines(store):
        states = lines.states[lines.replied]
        to_final.add(states[:, hidden:] * input_scale, teacher.ungained(states[:, :hidden]))
    fc = to_final.solve()

    to_next = LeastSquares()
    for lines in sample_lines(store):
        used = lines.replied[1:]
        before = normalised((lines.states[:-1, hidden:][used] * input_scale) @ fc.T)
        embedded = normalised(teacher.embedding[lines.tokens[1:][used]])
        to_next.add(np.hstack([embedded, before]), teacher.ungained(lines.states[1:, :hidden][used]))
    join = to_next.solve()
    join[:, hidden:] -= np.eye(hidden)  # The residual stream has the state already.
    return Solved(input_scale, fc, join)


def _norm(x: Array, gain: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + EPSILON) * gain


def _heads_first(x: Float[Array, "rows heads size"], stretches: int) -> Float[Array, "batch heads length size"]:
    return x.reshape(stretches, -1, *x.shape[1:]).swapaxes(1, 2)
