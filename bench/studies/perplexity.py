"""Measure what each lossy setting costs: perplexity, KL, how often the likeliest token changes, and bits on a link."""

import dataclasses
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from engine.activations import link_dtype
from engine.chat.prompts.corpus import read_corpus
from engine.cli import flags
from engine.cluster.work_frames import Encoding, RowCoder
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.planner.search import nearest_split
from engine.stage.assignment import Assignment
from engine.stage.caches import Caches
from engine.stage.hardware.machine import Machine
from engine.tokenizer import Tokenizer
from engine.window import CPU_WINDOW_ROWS, NO_RECORD
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init, load
from models.checkpoint.weights import Weights
from models.kernels.checks import KernelWorkload
from models.kernels.interface import KernelContext
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.rows import Rows
from models.kernels.tape import Tape
from models.layers.pools import Pools
from models.limits import MAX_BRANCH, NO_PLACE, PAGE_SIZE
from models.trunk import Trunk

LENGTH = 256  # Of each stretch of text, which starts with no context.
REFERENCE = "The defaults"
VARIANTS: dict[str, dict[str, str]] = {
    REFERENCE: {},
    "`--residual-dtype float32`": {"residual_dtype": "float32"},
    "`--quantize int8`": {"quantize": "int8"},
    "`--quantize int4`": {"quantize": "int4"},
    "`--kv-dtype int8`": {"kv_dtype": "int8"},
    "`--residual-dtype int8`": {"residual_dtype": "int8"},
    "`--wire-dtype int8`": {"wire_dtype": "int8"},
    "`--wire-dtype compact`": {"wire_dtype": "compact"},
}


class Score(NamedTuple):
    perplexity: float
    logprobs: np.ndarray  # After each token that is scored.
    bits: float  # Of each value between the stages, once compressed.
    coded_per_second: float  # Values, each both written and read.


def main() -> None:
    parser = flags.Parser("bench.perplexity", __doc__)
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("--corpus", type=Path, required=True, metavar="FILE", help="JSON Lines, JSON, CSV or text")
    add("--tokens", type=int, default=4096, metavar="N", help="default: 4096")
    add(
        "--also",
        type=flags.list_of(str),
        default=(),
        metavar="MODEL,…",
        help="other copies of the model, such as a GGUF",
    )
    add("--length", type=flags.positive, default=LENGTH, metavar="N", help=f"of each stretch (default: {LENGTH})")
    add("--copying", action="store_true", help="each stretch says its first half twice, and only the copy is scored")
    add("--only", type=flags.list_of(str), default=("",), metavar="WORD,…", help="just the settings so named")
    add("--like-llama-cpp", action="store_true", help=f"score the text file as `llama-perplexity -c {LENGTH}` does")
    given = vars(parser.parse_args())
    with flags.command():
        machine = Machine(settings := flags.read(HostSettings, given))
        model = Checkpoint(settings.model, machine.cache_dir, settings.revision)
        text = "\n\n".join(message["content"] for messages in read_corpus(given["corpus"]) for message in messages)
        length = given["length"]
        if length % (2 * PAGE_SIZE):
            raise SettingsError(f"--length must be a multiple of {2 * PAGE_SIZE}")
        variants = {
            name: VARIANTS[name] for name in VARIANTS if any(word in name for word in (REFERENCE, *given["only"]))
        }
        scored = slice(length // 2, None) if "copying" in given else slice(None)
        if "like_llama_cpp" in given:  # The file as it is, and only the second half of each stretch.
            text = given["corpus"].read_text(encoding="utf-8-sig")
            variants = {REFERENCE: VARIANTS[REFERENCE]}
            scored = slice(length // 2, -1)
        tokens = Tokenizer(model).encode(text, add_special_tokens=False)[: given["tokens"] + 1]
        stretches = [np.array(tokens[start : start + length + 1]) for start in range(0, len(tokens) - length, length)]
        if not stretches:
            raise SettingsError(f"--corpus and --tokens must give more than {length} tokens")
        if "copying" in given:
            stretches = [np.resize(stretch[: length // 2], length + 1) for stretch in stretches]
        runs = [(name, model, changes) for name, changes in variants.items()]
        runs += [(Path(other).name, Checkpoint(other, machine.cache_dir), {}) for other in given["also"]]
        print(f"{length * len(stretches):,} tokens, two stages\n")
        print("| | Perplexity | KL | Same likeliest token | Bits a value on a link | Million values a second |")
        print("|---" * 6 + "|")
        reference = None
        for name, checkpoint, changes in runs:
            own = score(machine, checkpoint, stretches, scored, **changes)
            reference = reference or own
            print(f"| {name} | {' | '.join(_cells(own, reference))} |", flush=True)


def _cells(own: Score, reference: Score) -> list[str]:
    pairs = zip(reference.logprobs, own.logprobs, strict=True)
    divergence = np.mean([np.dot(np.exp(right), right - found) for right, found in pairs])
    same = np.mean(own.logprobs.argmax(axis=1) == reference.logprobs.argmax(axis=1))
    speed = own.coded_per_second / 1e6
    return [f"{own.perplexity:.3f}", f"{divergence:.5f}", f"{same:.1%}", f"{own.bits:.2f}", f"{speed:.0f}"]


def score(
    machine: Machine,
    model: Checkpoint,
    stretches: Sequence[np.ndarray],
    scored: slice,
    quantize: str = "none",
    kv_dtype: str = "bfloat16",
    wire_dtype: str = "lossless",
    residual_dtype: str = "bfloat16",
) -> Score:
    length = len(stretches[0]) - 1
    config = model.config
    depth = config.num_hidden_layers
    middle, _ = nearest_split([depth // 2, depth - depth // 2], config.cuts())
    halves = range(middle), range(middle, depth)

    def build(weights: Weights) -> list[Trunk]:
        return [Trunk(weights, config, half) for half in halves]

    def workload() -> KernelWorkload:
        return KernelWorkload.of(
            abstract_init(build, model.tensors, LoadConfig(ReferenceKernels("bfloat16"), quantize))[0], kv_dtype
        )

    kernels = machine.selector.select("bfloat16", workload)
    first, last = load(build, model.tensors, [(LoadConfig(kernels, quantize), machine.local[0])], lambda *_: None)[0]

    @jax.jit
    def through(trunk: Trunk, x: Any) -> jax.Array:
        index = jnp.arange(length)
        pages = length // PAGE_SIZE
        rows = Rows(
            live=jnp.int32(length),
            positions=index,
            lanes=jnp.zeros_like(index),
            paged=index + 1,
            ancestors=jnp.zeros((length, MAX_BRANCH), jnp.int32),
            block_tables=jnp.arange(pages)[None],
        )
        context = KernelContext(kernels, rows.live)
        assignment = Assignment(range(0), "bfloat16", pages, 1, length, kv_dtype=kv_dtype, states=1)
        shapes = Caches(trunk.caches, kernels, assignment).shapes()
        pools = Pools.of(jax.tree.map(jnp.zeros_like, shapes), trunk.caches)
        chain = jnp.column_stack([index, jnp.full(length, NO_RECORD), jnp.where(index, 0, NO_PLACE), 0 * index])
        metadata = dataclasses.replace(trunk.attention_metadata(rows, kernels), tape=Tape(rows.live, chain))
        y, _ = trunk(trunk.residual_of(x) if trunk.first else x, pools, metadata, context, residual_dtype)
        return jax.nn.log_softmax(trunk.logits(y, context)) if trunk.last else y

    dtype = link_dtype(wire_dtype, residual_dtype)
    encoding = Encoding(dtype, compressed=True)
    sender, receiver = RowCoder(), RowCoder()
    surprises = []
    kept = []
    sent_bytes = 0
    seconds = 0.0
    for tokens in stretches:
        x = np.asarray(through(first, tokens[:-1]))
        received = []
        began = time.perf_counter()
        for window in np.split(x, range(CPU_WINDOW_ROWS, length, CPU_WINDOW_ROWS)):
            data = sender.encode(window, encoding)
            received.append(receiver.decode(data, window.shape, encoding))
            sent_bytes += len(data)
        seconds += time.perf_counter() - began
        logprobs = np.asarray(through(last, np.vstack(received)))
        surprises.append(-logprobs[np.arange(length), tokens[1:]][scored].mean())
        kept.append(logprobs[scored])
    values = len(stretches) * length * config.residual_size
    return Score(math.exp(np.mean(surprises)), np.concatenate(kept), 8 * sent_bytes / values, values / seconds)
