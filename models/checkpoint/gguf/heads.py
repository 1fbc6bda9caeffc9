"""A head of any kind but MTP as llama.cpp's converter writes it, read as if it were the original."""

import json
import re
from typing import Any

import numpy as np

from models.checkpoint.files import Files, doubting_headers
from models.checkpoint.gguf import names
from models.checkpoint.gguf.header import read_header
from models.checkpoint.gguf.store import Gguf, choose_shards
from models.checkpoint.store import Entry
from models.errors import ModelError

ARCHITECTURES = ("eagle3", "dflash")
INTEGERS = {"I32": "<i4", "I64": "<i8"}
MOST_PADDING = 1024  # Rows beyond the tokenizer's. MiniMax has 9, and Qwen up to about 400.
SETTINGS = {
    "block_count": "num_hidden_layers",
    "target_hidden_size": "target_hidden_size",
    "norm_before_residual": "norm_before_residual",
    "norm_before_fc": "norm_before_fc",
    "block_size": "block_size",
    "attention.causal": "is_causal",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.value_scale": "attention_value_scale",
    "hidden_activation": "hidden_act",
    **{name: name for name in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
    "sample_from_anchor": "sample_from_anchor",
}
MARKOV_CODES = "markov_head.markov_w1.weight"
SCORING = {
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "conf_proj": "confidence_head.proj",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "selector_hidden": "candidate_selector.hidden_projection",
}
CONVOLUTION = re.compile(r"blk\.(\d+)\.(attn|ffn)_conv_(base|proj)(\.weight)?")


def holds_head(files: Files, choice: str) -> bool:
    first = choose_shards(files, choice)[0]
    with doubting_headers(files, [first]):
        return read_header(files, first).metadata.get("general.architecture") in ARCHITECTURES


class GgufHead(Gguf):
    architectures = ARCHITECTURES

    def _text(self, name: str) -> str | None:
        try:
            return json.dumps(self._fields()) if name == "config.json" else None
        except KeyError as error:
            raise ModelError(f"{self.origin} has no {error.args[0]}") from None
        except TypeError as error:
            raise ModelError(f"{self.origin} is damaged: {error}") from None

    def draft_tokens(self) -> np.ndarray:
        """The converter has turned `d2t`'s offsets into the trunk's ids."""
        entry = self._entries["d2t"]
        return entry.lines(self._files, range(entry.shape[0])).ravel().view(INTEGERS[entry.dtype])

    def vocab_size(self, of_trunk: int) -> int:
        """The file lists its tokenizer's tokens, and may leave out the rows that only pad the trunk's matrices."""
        if self.has("embed_tokens.weight"):
            return self._entries["embed_tokens.weight"].shape[0]
        if self.has("lm_head.weight") and not self.has("d2t"):
            return self._entries["lm_head.weight"].shape[0]
        listed = len(self._metadata["tokenizer.ggml.tokens"])
        return of_trunk if abs(of_trunk - listed) < MOST_PADDING else listed

    def _fields(self) -> dict[str, Any]:
        prefix = f"{self._architecture}."
        own = {key.removeprefix(prefix): value for key, value in self._metadata.items() if key.startswith(prefix)}
        fields = {theirs: own[key] for key, theirs in (names.SETTINGS | SETTINGS).items() if key in own}
        fields["vocab_size"] = len(self._metadata["tokenizer.ggml.tokens"])
        fields["attention_bias"] = self.has("layers.0.self_attn.q_proj.bias")
        if own.get("rope.scaling.type", "none") != "none":
            fields["rope_scaling"] = names.rope_scaling({key: own[key] for key in names.YARN if key in own})
        if self.has("rope_freqs.weight"):
            fields["rope_scaling"] = {"divisors": self._rope_divisors()}
        if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
            fields["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        if self._architecture == "eagle3":
            return fields | {"eagle_aux_hidden_state_layer_ids": own["target_layers"]}
        if self.has(MARKOV_CODES):
            fields["markov_rank"] = self._entries[MARKOV_CODES].shape[-1]
            if fields.get("hidden_act") == "swigluoai":  # MiniMax's, whose rows see their whole block.
                fields.setdefault("is_causal", False)
        fields["dflash_config"] = {
            "target_layer_ids": [boundary - 1 for boundary in own["target_layers"]],
            "mask_token_id": self._metadata["tokenizer.ggml.mask_token_id"],
        }
        return fields

    def _add(self, name: str, entry: Entry) -> None:
        if name == "d2t" and entry.dtype in INTEGERS:
            self._entries[name] = entry
        else:
            super()._add(name, entry)

    def _name_of(self, name: str) -> str | None:
        if name == "fc.weight":
            return name
        if name == "enc.output_norm.weight":
            return "input_norm.weight" if self._architecture == "eagle3" else "hidden_norm.weight"
        if name == "blk.0.attn_norm_2.weight":
            return "layers.0.hidden_norm.weight"
        stem, _, suffix = name.rpartition(".")
        if stem in SCORING and suffix in ("weight", "bias"):
            return f"{SCORING[stem]}.{suffix}"
        if found := CONVOLUTION.fullmatch(name):
            half = "attention" if found[2] == "attn" else "mlp"
            return (
                f"layers.{found[1]}.{half}_conv.{'base_kernel' if found[3] == 'base' else 'kernel_projection.weight'}"
            )
        known = names.tensor_name(name, self._architecture)
        return known and known.removeprefix("model.")

    def _interleaved_head(self, name: str) -> int:
        """EAGLE-3 goes through the converter's Llama, and DFlash through its Qwen3, which interleaves nothing."""
        if self._architecture != "eagle3" or not re.search(r"\.[qk]_proj\.", name):
            return 1
        heads: int = self._metadata["eagle3.attention.head_count"]
        return self._entries["layers.0.self_attn.q_proj.weight"].shape[0] // heads
