"""Judges of DFlash 2 and DSpark heads, whose logits depend on the drafts before them. `judges.py` says what one is."""

import json
import warnings
from unittest import mock

import safetensors.torch
import torch
import transformers

from tests import tiny
from tests.judges import DRAFT_VOCAB, SLIDING, Judge, layer_fields, states_at

MASK = 299
RANK = 32
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 2, "selector_rank": RANK, "selector_top_k": 6}


def among(candidates, scores, trunk):
    return torch.full((trunk.config.get_text_config().vocab_size,), -torch.inf).index_put(
        (candidates.ravel(),), scores.ravel()
    )


class BlockJudge(Judge):
    """For the packages whose model takes one block after a whole context."""

    mask = None

    def context(self, tokens):
        return states_at(self.trunk, tokens, self.boundaries)

    def block_states(self, text):
        size = self.head.block_size
        embedded = self.trunk.get_input_embeddings()(torch.tensor([[text[-1], *[MASK] * (size - 1)]]))
        if self.mask is not None:
            embedded[0, 1:] = self.mask
        positions = torch.arange(len(text) - 1 + size)[None]
        return self.head(position_ids=positions, noise_embedding=embedded, target_hidden=self.context(text[:-1]))


class ZLabDFlash2(BlockJudge):
    @staticmethod
    def write(trunk, folder, has_mask=False, selector_top_k=6, **changes):
        from dflash.model import DFlash2DraftModel

        own = {
            "architectures": ["DFlash2DraftModel"],
            "num_target_layers": tiny.LAYERS,
            "dflash_config": {"block_size": 5, "mask_token_id": MASK, "target_layer_ids": [0, 1, 2], **DFLASH2},
        }
        own["dflash_config"]["selector_top_k"] = min(selector_top_k, trunk.config.get_text_config().vocab_size)
        config = transformers.Qwen3Config(**layer_fields(trunk) | own | changes)
        judge = ZLabDFlash2(trunk, DFlash2DraftModel(config), [1, 2, 3]).randomised()
        path = judge.save(folder) / "model.safetensors"
        tensors = safetensors.torch.load(path.read_bytes())
        safetensors.torch.save_file(
            {name.replace("codebook.weight", "codebook"): x for name, x in tensors.items()}, path
        )
        if has_mask:
            judge.mask = torch.linspace(-1, 1, config.hidden_size).bfloat16()
            torch.save({"mask_token_id": MASK, "embedding": judge.mask}, folder / "mask_embedding.pt")
        return judge

    def draft_logits(self, text, path):
        row = self.block_states(text)[:, 1 + len(path), None]
        before = torch.tensor([[*text, *path][-1]])
        _, candidates, shares = self.head.propose(row, before, self.trunk.lm_head, temperature=1.0)
        return among(candidates, shares.log(), self.trunk)


class SpecForgeDSpark(BlockJudge):
    @staticmethod
    def write(trunk, folder, markov_head_type="vanilla", **changes):
        with warnings.catch_warnings(action="ignore"):
            from specforge.modeling.draft.dspark import DSparkDraftModel

        nested = {"mask_token_id": MASK, "target_layer_ids": [0, 2], "enable_confidence_head": True}
        own = {
            "architectures": ["DSparkDraftModel"],
            "num_target_layers": tiny.LAYERS,
            "block_size": 3,
            "dflash_config": nested | {"markov_rank": RANK, "markov_head_type": markov_head_type},
        }
        config = transformers.Qwen3Config(**layer_fields(trunk) | own | changes)
        judge = SpecForgeDSpark(trunk, DSparkDraftModel(config), [1, 3]).randomised()
        judge.save(folder)
        return judge

    def draft_logits(self, text, path):
        """As its trainer has it: the anchor's row predicts the first draft."""
        rows = self.block_states(text)[:, : len(path) + 1]
        before = torch.tensor([[text[-1], *path]])
        return self.head.apply_logits_head(self.trunk.lm_head(rows), prev_token_ids=before, hidden_states=rows)[0, -1]


class MiniMaxDSpark(BlockJudge):
    """No package runs it on a CPU. This is dflash's block, with MiniMax's norms, MLP and RoPE from transformers."""

    @staticmethod
    def write(trunk, folder):
        """In the layout of the folder `dspark` of MiniMax-M3.1-Flash."""
        from dflash.model import DFlashDraftModel
        from speculators.models.dspark.model_definitions import MarkovHead
        from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as minimax

        fields = layer_fields(trunk, **SLIDING | {"layer_types": ["sliding_attention"] * 2})
        ids = [0, tiny.LAYERS - 1]
        nested = {"block_size": 3, "mask_token_id": MASK, "target_layer_ids": ids}
        config = transformers.Qwen3Config(
            **fields, num_target_layers=tiny.LAYERS, dflash_config=nested, is_causal=False
        )
        config.swiglu_alpha, config.swiglu_limit = 1.702, 1.5  # Low enough to clamp something.
        with (
            mock.patch("dflash.model.Qwen3RMSNorm", minimax.MiniMaxM3VLRMSNorm),
            mock.patch("dflash.model.Qwen3MLP", lambda own: minimax.MiniMaxM3VLDenseMLP(own, own.intermediate_size)),
        ):
            head = DFlashDraftModel(config)
        half = transformers.Qwen3Config(**fields | {"head_dim": fields["head_dim"] // 2})
        head.rotary_emb = type(head.rotary_emb)(half)
        vocab = config.vocab_size
        sizes = {"verifier_vocab_size": vocab, "draft_vocab_size": vocab, "hidden_size": config.hidden_size}
        head.markov_head = MarkovHead(markov_rank=RANK, **sizes)
        judge = MiniMaxDSpark(trunk, head, [1, tiny.LAYERS]).randomised()

        tensors = {}
        for name, x in head.state_dict().items():
            parts = name.split(".")
            if parts[0] == "layers":
                parts.insert(2, "decoder_layer")
            stored = "language_model.model.dspark." + ("final_" if parts[0] == "norm" else "") + ".".join(parts)
            halves = zip(("gate", "up"), x.chunk(2), strict=True) if "gate_up" in name else [("", x)]
            tensors |= {stored.replace("gate_up", half): part.clone() for half, part in halves}
        safetensors.torch.save_file(tensors, folder / "model-dspark-00001.safetensors")
        text_config = fields | {
            "intermediate_size": 7,  # The model's experts'.
            "rope_parameters": None,
            "rope_theta": fields["rope_parameters"]["rope_theta"],
            "rotary_dim": half.head_dim,
            "use_gemma_norm": True,
            "hidden_act": "swigluoai",
            "swiglu_alpha": config.swiglu_alpha,
            "swiglu_limit": config.swiglu_limit,
            "dspark_ffn_hidden_size": config.intermediate_size,
            "dspark_block_size": head.block_size,
            "dspark_noise_token_id": MASK,
            "dspark_target_layer_ids": ids,
            "dspark_markov_rank": RANK,
            "dspark_markov_head_type": "vanilla",
        }
        outer = {"architectures": ["DSparkMiniMaxDraftModel"], "model_type": "minimax_m3_vl"}
        (folder / "config.json").write_text(json.dumps(outer | {"text_config": text_config}))
        return judge

    def context(self, tokens):
        """Its last state is the last layer's own output, which transformers would give after the final norm."""
        with mock.patch.object(self.trunk.get_decoder().norm, "forward", lambda x: x):
            return super().context(tokens)

    def draft_logits(self, text, path):
        from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import apply_rotary_pos_emb

        def rotate(q, k, cos, sin):
            own = slice(-q.shape[2], None)
            return apply_rotary_pos_emb(q, q, cos[:, own], sin[:, own])[0], apply_rotary_pos_emb(k, k, cos, sin)[0]

        with mock.patch("dflash.model.apply_rotary_pos_emb", rotate):
            rows = self.block_states(text)[:, : len(path) + 1]
        bias = self.head.markov_head.block_bias(prev_token_ids=torch.tensor([[text[-1], *path]]), hidden_states=rows)
        return (self.trunk.lm_head(rows) + bias)[0, -1]


class SpeculatorsJudge(Judge):
    @classmethod
    def write_as(cls, model, config, trunk, folder, layers, **options):
        own = transformers.Qwen3Config(**layer_fields(trunk, **layers), attn_implementation="eager")
        shared = {"aux_hidden_state_layer_ids": [0, 3], "block_size": 4, "mask_token_id": MASK}
        judge = cls(trunk, model(config(transformer_layer_config=own, **shared, **options)), [0, 3]).randomised()
        judge.head.embed_tokens.load_state_dict(trunk.model.embed_tokens.state_dict())
        judge.save(folder, without=("embed_tokens", "verifier"))
        return judge

    def forced(self, text, path):
        """The arguments of a training pass with one block, whose true tokens are the path; and the row after that."""
        tokens = torch.tensor([[*text, *path, *[0] * (self.head.block_size - len(path))]])
        anchors = torch.arange(tokens.shape[1])[None] == len(text) - 1
        states = states_at(self.trunk, tokens[0].tolist(), self.boundaries)
        final = torch.zeros(*tokens.shape, self.trunk.config.hidden_size)
        row = len(path) + (0 if self.head.config.sample_from_anchor else 1)
        return (states, tokens, anchors, final, torch.zeros_like(tokens)), row


class SpeculatorsDSpark(SpeculatorsJudge):
    @classmethod
    def write(cls, trunk, folder, layers, **options):
        from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig

        options |= {"draft_vocab_size": DRAFT_VOCAB, "markov_rank": RANK}
        return cls.write_as(DSparkDraftModel, DSparkSpeculatorConfig, trunk, folder, layers, **options)

    def draft_logits(self, text, path):
        arguments, row = self.forced(text, path)
        with mock.patch("speculators.models.dspark.core.compute_metrics", lambda logits, *_, **__: (logits, None)):
            return self.head(*arguments, max_anchors=1)[1][0, row]


class SpeculatorsDFlash2(SpeculatorsJudge):
    @classmethod
    def write(cls, trunk, folder, layers, **options):
        from speculators.models.dflash2 import DFlash2DraftModel, DFlash2SpeculatorConfig

        options |= {"draft_vocab_size": trunk.config.vocab_size, **DFLASH2}
        return cls.write_as(DFlash2DraftModel, DFlash2SpeculatorConfig, trunk, folder, layers, **options)

    def draft_logits(self, text, path):
        head = self.head
        arguments, row = self.forced(text, path)
        states, logits, *_, places = head._backbone_forward(*arguments, max_anchors=1)
        candidates, scores = head.candidate_selector.select(logits, states, head._predecessor_ids(arguments[1], places))
        return among(candidates[0, row], scores[0, row], self.trunk)
