"""Some files keep all of a layer's experts in one tensor. A store offers their matrices as separate tensors.

For example, `input_linear.weight` of shape [32, 1024, 1024] becomes `experts.0.gate_proj.weight`,
`experts.0.up_proj.weight`, `experts.1.gate_proj.weight` and so on, each [512, 1024]. Each is a run of the file's bytes.
"""

import dataclasses
import math
import re
from collections.abc import Sequence

from models.checkpoint.store import Entry
from models.errors import ModelError

LANGUAGE_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # Beside a vision tower.
MOST_MEMBERS = 1 << 16
GATE_AND_UP = "experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"
DOWN = ("experts.{}.down_proj.weight",)
PARAMETERS = "hc_attn_fn", "hc_ffn_fn", "index_kpool_compress_gate"  # Matrices with no module of their own.
# How a name in safetensors ends, and how the names of its parts end. `{}` stands for an expert's index.
ENDINGS: dict[str, tuple[str, ...]] = {
    "experts.gate_up_proj": GATE_AND_UP,
    "experts.down_proj": DOWN,
    "experts.gate_up_proj_scale_inv": tuple(f"{part}_scale_inv" for part in GATE_AND_UP),
    "experts.down_proj_scale_inv": tuple(f"{part}_scale_inv" for part in DOWN),
    "block_sparse_moe.input_linear.weight": tuple(f"block_sparse_moe.{part}" for part in GATE_AND_UP),
    "block_sparse_moe.output_linear.weight": tuple(f"block_sparse_moe.{part}" for part in DOWN),
    "block_sparse_moe.router.weight": ("block_sparse_moe.router.layer.weight",),  # Only renamed, as are the rest.
    **{name: (f"{name}.weight",) for name in PARAMETERS},
}
FLATTENED = "conv1d.weight", "index_kpool_compress_ape", "A_log"  # Each is offered as one vector.
# Qwen's MTP layer goes by GLM's names, as the layer after the last.
IN_MTP = {
    "mtp.layers.0.": "",
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "shared_head.norm.",
}


def parts_of(stored: str, depth: int = 0) -> list[str]:
    """Our names for what a tensor in safetensors holds, in a model of so many layers."""
    stored = LANGUAGE_MODEL.sub("", stored)
    if depth and (bare := stored.removeprefix("model.")).startswith("mtp."):
        renamed = (ours + bare.removeprefix(theirs) for theirs, ours in IN_MTP.items() if bare.startswith(theirs))
        stored = f"model.layers.{depth}.{next(renamed, bare)}"
    for ending, parts in ENDINGS.items():
        if stored.endswith(ending):
            return [stored.removesuffix(ending) + part for part in parts]
    return [stored]


def spellings_of(module: str, depth: int) -> list[str]:
    """Our name for a module, and then Qwen's if it is in the MTP layer."""
    own = module.removeprefix(f"model.layers.{depth}.")
    return [module] if own == module else [module, "mtp.fc" if own == "eh_proj" else f"mtp.layers.0.{own}"]


def pattern_of(name: str) -> str:
    """The name with `{}` for its expert's index."""
    return re.sub(r"(?<=\.experts\.)\d+(?=\.)", "{}", name)


def unstack(entry: Entry, parts: Sequence[str], origin: str) -> dict[str, Entry]:
    """Each member of the stack has its rows shared evenly among `parts`, in order."""
    if parts[0].endswith(FLATTENED):
        return {parts[0]: dataclasses.replace(entry, shape=(math.prod(entry.shape),))}
    if ".{}." not in parts[0]:
        return {parts[0]: entry}
    if len(entry.shape) != 3 or not 0 < entry.shape[0] <= MOST_MEMBERS or entry.shape[1] % len(parts):
        raise ModelError(f"{origin}: a tensor of shape {list(entry.shape)} cannot hold {parts[0].replace('{}', 'N')}")
    members, rows, inputs = entry.shape
    names = [part.replace("{}", str(member)) for member in range(members) for part in parts]
    size = entry.size // len(names)
    shape = rows // len(parts), inputs
    return {
        name: dataclasses.replace(entry, shape=shape, start=entry.start + place * size, size=size)
        for place, name in enumerate(names)
    }
