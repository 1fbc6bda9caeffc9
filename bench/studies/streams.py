"""Bits a value on a link, without and with prediction between a residual's streams. The weights are random."""

import argparse
import importlib

import numpy as np

from engine.cluster.streams import Streams
from engine.cluster.work_frames import Encoding, RowCoder

STREAMS = Streams(count=4, width=4096)
ROWS = 256
VOCABULARY = 1024
CUTS = 1, 4, 8


def residuals() -> dict[str, np.ndarray]:
    """Of a `glm5_next` that is small in all but its residual, as transformers initialises it."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.manual_seed(0)
    config = transformers.Glm5NextTextConfig(
        vocab_size=VOCABULARY,
        pad_token_id=None,
        hidden_size=STREAMS.width,
        hc_mult=STREAMS.count,
        num_hidden_layers=max(CUTS) + 1,
        intermediate_size=256,
        moe_intermediate_size=64,
        n_routed_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        linear_num_heads=2,
        index_n_heads=2,
        q_lora_rank=64,
        kv_lora_rank=64,
    )
    model = transformers.Glm5NextTextModel(config).eval()
    with torch.inference_mode():
        states = model(torch.randint(VOCABULARY, (1, ROWS)), output_hidden_states=True, use_cache=False).hidden_states
    return {f"After layer {cut}": states[cut][0].flatten(1).numpy() for cut in CUTS}


def bits(x: np.ndarray, dtype: str, window_rows: int, layout: Streams | None) -> float:
    coder, encoding = RowCoder(layout), Encoding(dtype, compressed=True)
    return 8 * sum(len(coder.encode(window, encoding)) for window in np.split(x, ROWS // window_rows)) / x.size


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    independent = np.random.default_rng(0).standard_normal((ROWS, STREAMS.count * STREAMS.width), np.float32)
    cases = [(dtype, rows) for dtype in ("bfloat16", "compact") for rows in (1, 64)]
    print("| Streams |", " | ".join(f"`{dtype}`, windows of {rows}" for dtype, rows in cases), "|")
    print("|---" * (len(cases) + 1) + "|")
    for name, x in {**residuals(), "Independent Gaussians": independent}.items():
        cells = (f"{bits(x, *case, None):.2f} → {bits(x, *case, STREAMS):.2f}" for case in cases)
        print(f"| {name} |", " | ".join(cells), "|")
