"""Training an MTP head: a new one, one that was trained before, or the model's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from engine.training.least_squares import LeastSquares, normalised, sample_lines
from engine.training.rollout import Present, Tensors, build, rollout
from engine.training.store import StateStore
from engine.training.teacher import LENGTH, Teacher, TrainingBatch, read_tensors
from models.checkpoint.assumed import Assumed
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.heads import NativeHead, TrainedHead, save_head
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import tensors_of
from models.checkpoint.weights import Source, Stack, Weights
from models.heads.mtp import MtpHead
from models.heads.vocabulary import DRAFT_TOKENS
from models.quant.formats import F32
from models.quant.matrix import Matrix
from models.quant.policy import is_routed

WIDTH = 2  # Of a new head's MLP, in hidden sizes.
SPREAD = 0.3  # Of a new matrix's outputs, for inputs of unit spread.
NEW_RATE = 6e-4
TUNING_RATE = 2e-4


class Start(NamedTuple):
    tensors: dict[str, np.ndarray]  # All of the head's, as they are stored.
    width: int | None
    new: bool


class MtpTrainingConfig:
    def __init__(self, trunk: Checkpoint, start: Start, teacher: Teacher) -> None:
        self.is_new = start.new
        self.peak_rate = NEW_RATE if start.new else TUNING_RATE
        self.tensors, self.frozen = divide(start, trunk)
        self._trunk = trunk
        self._start = start
        self._teacher = teacher

    def rollout(self, tensors: Tensors, batch: TrainingBatch, batches: Sequence[int]) -> list[Array]:
        config = self._trunk.config
        head = build(tensors, config, self._start.width)
        return rollout(head, config, batch.embedded, batch.states[:, :LENGTH], batch.positions, batch.visible, batches)

    def save(self, out: Path, tensors: Tensors, drafted: np.ndarray, agreement: list[float]) -> None:
        stored = self._start.tensors | jax.device_get(dict(tensors))
        stored |= {DRAFT_TOKENS: drafted, "draft_head.weight": self._teacher.head[drafted]}
        save_head(out, self._trunk, stored, self._start.width, agreement)


def starting_point(
    trunk: Checkpoint, head: NativeHead | TrainedHead | None, teacher: Teacher, store: StateStore, progress: Progress
) -> Start:
    config = trunk.config
    if isinstance(head, NativeHead):
        stored = read_tensors(head.checkpoint, tensors_of(head.build, head.store), progress)
        return Start(
            {name.removeprefix(f"{head.prefix}."): tensor for name, tensor in stored.items()}, width=None, new=False
        )
    if head:
        tensors = {name: tensor for name, tensor in head.tensors().items() if not name.startswith("draft_")}
        return Start(tensors, head.manifest.width, new=False)
    width = WIDTH * config.hidden_size
    choose = np.random.default_rng(0)
    tensors = {}
    for name, shape in tensors_of(lambda weights: MtpHead(weights, config, width), Assumed(F32, F32)).items():
        drawn = choose.normal(0, SPREAD * shape[-1] ** -0.5, shape) if len(shape) > 1 else np.ones(shape)
        tensors[name] = drawn.astype(np.float32)
    tensors["shared_head.norm.weight"] = teacher.final_gain
    tensors["eh_proj.weight"] = _best_linear_step(teacher, store)
    for name in "self_attn.o_proj.weight", "mlp.down_proj.weight":
        tensors[name][...] = 0
    return Start(tensors, width, new=True)


def _best_linear_step(teacher: Teacher, store: StateStore) -> np.ndarray:
    """From a token and the state before it to the next state. The trunk's own last norm puts that on its scale."""
    problem = LeastSquares()
    for lines in sample_lines(store):
        used = lines.replied[1:]
        inputs = np.hstack([normalised(teacher.embedding[lines.tokens[1:]]), normalised(lines.states[:-1])])
        problem.add(inputs[used], teacher.ungained(lines.states[1:][used]))
    return problem.solve()


def divide(start: Start, trunk: Checkpoint) -> tuple[Tensors, Tensors]:
    """The tensors to train, and the routed experts, stacked. Those stay frozen: Adam's state for them would not fit."""
    frozen = {}

    class Stacker(Source):
        def matrix(self, stack: Stack, abstract: Matrix, offloaded: bool) -> Matrix:
            if is_routed(stack[0][0].name):
                joined = [np.concatenate([start.tensors[part.name] for part in parts]) for parts in stack]
                frozen[stack[0][0].name] = jnp.asarray(np.stack(joined))
            return abstract

    MtpHead(Weights(Stacker(Present(start.tensors), LoadConfig())), trunk.config, start.width)
    return {name: jnp.array(x, jnp.float32) for name, x in start.tensors.items() if not is_routed(name)}, frozen
