"""Times transformers on one decoder layer in bfloat16. Nothing else outside the tests imports PyTorch."""

import importlib
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any


def time_transformers(
    fields: Mapping[str, Any], platform: str, cases: Sequence[tuple[int, int]], repeats: int
) -> list[float]:
    """The median seconds for each case: so many new rows, after so many tokens of context."""
    torch, transformers = (importlib.import_module(name) for name in ("torch", "transformers"))
    device = "cuda" if platform == "gpu" else "cpu"
    fields = {**fields, "num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
    sparse: dict[str, dict[str, Any]] = {
        "glm4_moe": {"first_k_dense_replace": 0},
        "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    }
    fields |= sparse.get(fields["model_type"], {})
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    model.to_empty(device=device)

    def timed(rows: int, cache: Any) -> float:
        x = torch.randn(1, rows, config.hidden_size, dtype=torch.bfloat16, device=device)
        x.sum().item()  # Reading a value waits for the device.
        start = time.perf_counter()
        model(inputs_embeds=x, past_key_values=cache, use_cache=True).last_hidden_state.sum().item()
        return time.perf_counter() - start

    with torch.inference_mode():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if tensor.ndim == 1:
                tensor.fill_("norm" in name or "inv_freq" in name)
            elif tensor.ndim == 2:
                tensor.normal_(0, 0.5 * tensor.shape[-1] ** -0.5)
            else:
                tensor[1:] = tensor[0].normal_(0, 0.5 * tensor.shape[-1] ** -0.5)
        timed(1, sample := transformers.DynamicCache(config=config))
        results = []
        for rows, context in cases:
            past = [part.repeat(1, 1, context, 1) for part in (sample.layers[0].keys, sample.layers[0].values)]
            times = []
            for _ in range(1 + repeats):
                (cache := transformers.DynamicCache(config=config)).update(*past, 0)
                times.append(timed(rows, cache))
            results.append(statistics.median(times[1:]))
    return results
