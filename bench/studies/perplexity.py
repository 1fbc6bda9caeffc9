"""Measure what each lossy setting costs: perplexity on a text, and how often the likeliest token changes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from engine.cli import flags
from engine.cli.corpus import read_corpus
from engine.cluster.activations import compress, decode, encode
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.hardware.machine import Machine
from engine.text.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init, load
from models.checkpoint.weights import Weights
from models.kernels.checks import Workload
from models.kernels.interface import KernelContext
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.rows import Rows
from models.limits import MAX_BRANCH, PAGE_SIZE
from models.trunk import Trunk

LENGTH = 256  # Of each stretch of text, which starts with no context.
VARIANTS: dict[str, dict[str, str]] = {
    "as it is": {},
    "`--quantize int8`": {"quantize": "int8"},
    "`--quantize int4`": {"quantize": "int4"},
    "`--kv-dtype int8`": {"kv_dtype": "int8"},
    "`--wire-dtype bfloat16`": {"wire_dtype": "bfloat16"},
    "`--wire-dtype int8`": {"wire_dtype": "int8"},
    "`--residual-dtype bfloat16`": {"residual_dtype": "bfloat16", "wire_dtype": "bfloat16"},
    "`--residual-dtype int8`": {"residual_dtype": "int8", "wire_dtype": "int8"},
}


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
    add("--like-llama-cpp", action="store_true", help=f"score the text file as `llama-perplexity -c {LENGTH}` does")
    given = vars(parser.parse_args())
    with flags.command():
        machine = Machine(settings := flags.read(HostSettings, given))
        model = Checkpoint(settings.model, machine.cache_dir, settings.revision)
        text = "\n\n".join(message["content"] for messages in read_corpus(given["corpus"]) for message in messages)
        variants = VARIANTS
        scored = slice(None)
        if "like_llama_cpp" in given:  # The file as it is, and only the second half of each stretch.
            text = given["corpus"].read_text(encoding="utf-8-sig")
            variants = {"as it is": {}}
            scored = slice(LENGTH // 2, -1)
        tokens = Tokenizer(model).encode(text, add_special_tokens=False)[: given["tokens"] + 1]
        stretches = [np.array(tokens[start : start + LENGTH + 1]) for start in range(0, len(tokens) - LENGTH, LENGTH)]
        if not stretches:
            raise SettingsError(f"--corpus and --tokens must give more than {LENGTH} tokens")
        runs = [(name, model, changes) for name, changes in variants.items()]
        runs += [(Path(other).name, Checkpoint(other, machine.cache_dir), {}) for other in given["also"]]
        print(
            f"{LENGTH * len(stretches):,} tokens, two stages\n\n"
            "| | perplexity | change | same likeliest token | bits a value on a link |\n|---|---|---|---|---|"
        )
        first = None
        for name, checkpoint, changes in runs:
            perplexity, likeliest, bits = score(machine, checkpoint, stretches, scored, **changes)
            first = first or (perplexity, likeliest)
            print(
                f"| {name} | {perplexity:.3f} | {perplexity / first[0] - 1:+.2%} | "
                f"{np.mean(likeliest == first[1]):.1%} | {bits:.1f} |",
                flush=True,
            )


def score(
    machine: Machine,
    model: Checkpoint,
    stretches: Sequence[np.ndarray],
    scored: slice,
    quantize: str = "none",
    kv_dtype: str = "bfloat16",
    wire_dtype: str = "lossless",
    residual_dtype: str = "float32",
) -> tuple[float, np.ndarray, float]:
    """The perplexity, each likeliest token, and the bits of each value between the stages once compressed."""
    config = model.config
    depth = config.num_hidden_layers
    halves = range(depth // 2), range(depth // 2, depth)

    def build(weights: Weights) -> list[Trunk]:
        return [Trunk(weights, config, half) for half in halves]

    def workload() -> Workload:
        return Workload.of(
            abstract_init(build, model.tensors, LoadConfig(ReferenceKernels("bfloat16"), quantize))[0], kv_dtype
        )

    kernels = machine.selector.select("bfloat16", workload)
    first, last = load(build, model.tensors, [(LoadConfig(kernels, quantize), machine.local[0])], lambda *_: None)[0]

    @jax.jit
    def through(trunk: Trunk, x: Any) -> jax.Array:
        index = jnp.arange(LENGTH)
        pages = LENGTH // PAGE_SIZE
        rows = Rows(
            live=jnp.int32(LENGTH),
            positions=index,
            lanes=jnp.zeros_like(index),
            paged=index + 1,
            ancestors=jnp.zeros((LENGTH, MAX_BRANCH), jnp.int32),
            block_tables=jnp.arange(pages)[None],
        )
        context = KernelContext(kernels, rows.live)
        pool = kernels.pool_shapes(trunk.kv_shape, kv_dtype, layers=len(halves[trunk.last]), pages=pages).zeros()
        metadata = trunk.attention_metadata(rows, kernels)
        y, _ = trunk(trunk.embed(x) if trunk.first else x, pool, metadata, context, residual_dtype)
        return jax.nn.log_softmax(trunk.logits(y, context)) if trunk.last else y

    surprises = []
    likeliest = []
    bits = []
    for tokens in stretches:
        sent = encode(np.asarray(through(first, tokens[:-1])), wire_dtype)
        bits.append(8 * len(compress(sent, wire_dtype)) / (LENGTH * config.hidden_size))
        logprobs = np.asarray(through(last, decode(sent, LENGTH, config.hidden_size, wire_dtype)))
        surprises.append(-logprobs[np.arange(LENGTH), tokens[1:]][scored].mean())
        likeliest.append(logprobs.argmax(axis=1))
    return math.exp(np.mean(surprises)), np.concatenate(likeliest), float(np.mean(bits))
