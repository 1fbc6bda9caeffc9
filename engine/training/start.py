"""Where training starts: the trunk's two ends, the head's first weights, and its vocabulary."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from engine.training.rollout import Tensors
from engine.training.store import Store
from engine.training.student import Teacher
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.heads import Head, NativeHead
from models.checkpoint.loader import tensors_of
from models.checkpoint.weights import Parts, Weights
from models.mtp import MtpHead

WIDTH = 2  # Of a new head's MLP, in hidden sizes.


class Start(NamedTuple):
    tensors: dict[str, np.ndarray]  # All of the head's, as they are stored.
    width: int | None
    new: bool


def read_teacher(trunk: Checkpoint, progress: Progress) -> Teacher:
    config = trunk.config
    names = ["model.embed_tokens.weight"] + ["lm_head.weight"] * (not config.tie_word_embeddings)
    trunk.fetch(dict.fromkeys(names, (config.vocab_size, config.hidden_size)), progress)
    matrices = [trunk.read(name) for name in names]
    return Teacher(matrices[0], matrices[-1])


def starting_point(trunk: Checkpoint, head: Head | None, progress: Progress) -> Start:
    config = trunk.config
    if isinstance(head, NativeHead):
        shapes = tensors_of(lambda weights: MtpHead(weights / head.prefix, config))
        head.checkpoint.fetch(shapes, progress)
        return Start({name.removeprefix(f"{head.prefix}."): head.checkpoint.read(name) for name in shapes}, None, False)
    if head:
        tensors = {name: tensor for name, tensor in head.tensors().items() if not name.startswith("draft_")}
        return Start(tensors, head.manifest.width, False)
    width, choose = WIDTH * config.hidden_size, np.random.default_rng(0)
    tensors = {}
    for name, shape in tensors_of(lambda weights: MtpHead(weights, config, width)).items():
        drawn = choose.normal(0, 0.5 * shape[-1] ** -0.5, shape) if len(shape) > 1 else np.ones(shape)
        tensors[name] = drawn.astype(np.float32)
    # The trunk's own last norm puts the head's states on the scale that the trunk's head reads.
    trunk.fetch({"model.norm.weight": (config.hidden_size,)}, progress)
    tensors["shared_head.norm.weight"] = trunk.read("model.norm.weight").astype(np.float32)
    return Start(tensors, width, True)


def divide(start: Start, trunk: Checkpoint) -> tuple[Tensors, Tensors]:
    """The tensors to train, and the routed experts, stacked. Those stay frozen: Adam's state for them would not fit."""
    frozen = {}

    class Stacker:
        def vector(self, parts: Parts) -> None: ...

        def matrix(self, parts: Parts, inputs: int, exact: bool) -> None: ...

        def matrices(self, stack: list[Parts], inputs: int) -> None:
            joined = [np.concatenate([start.tensors[name] for name in parts]) for parts in stack]
            frozen[next(iter(stack[0]))] = jnp.asarray(np.stack(joined))

    MtpHead(Weights(Stacker()), trunk.config, start.width)  # type: ignore[arg-type]
    return {name: jnp.array(x, jnp.float32) for name, x in start.tensors.items() if ".experts." not in name}, frozen


def likeliest_tokens(store: Store, vocabulary: int) -> np.ndarray:
    """Every token, commonest first. Among equals the lower id goes first, since tokenizers merge in order of frequency."""
    return np.argsort(-np.bincount(store.facts().tokens, minlength=vocabulary), kind="stable").astype(np.int32)
