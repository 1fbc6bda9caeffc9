"""Tiny random draft heads, made, saved and run by the packages that define their formats.

A judge gives the logits that follow `path`, a run of drafts after `text`, whose last token the trunk has just chosen.
"""

import json
import os
import sys
import warnings
from unittest import mock

import safetensors.torch
import torch
import transformers

from tests import tiny

os.environ["TORCHDYNAMO_DISABLE"] = "1"
for not_needed_here in "datasets", "hs_connectors", "loguru":
    sys.modules.setdefault(not_needed_here, mock.MagicMock(__spec__=None))

DRAFT_VOCAB = 120
SLIDING = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 21,
}
YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 64}


def layer_fields(trunk, **changes):
    """Unlike the trunk's own attention, and of sizes that the CUDA kernels take if the trunk's are."""
    own = trunk.config.get_text_config()
    heads = 8 if own.hidden_size % 8 == 0 else 3
    shape = {"num_attention_heads": heads, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 64}
    rope = {"rope_type": "default", "rope_theta": 777.0}
    fields = {"vocab_size": own.vocab_size, "hidden_size": own.hidden_size, "num_hidden_layers": 1}
    return fields | shape | {"rope_parameters": rope, "rms_norm_eps": 1e-5} | changes


def states_at(trunk, tokens, boundaries):
    states = trunk(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    states = [each.mean(dim=2) if each.ndim == 4 else each for each in states]  # Of several streams, as in vLLM.
    return torch.cat([states[boundary] for boundary in boundaries], dim=-1)


class Judge:
    def __init__(self, trunk, head, boundaries):
        self.trunk = trunk
        self.head = head.eval()
        self.boundaries = boundaries

    def randomised(self):
        head = self.head
        tiny.randomise(head, seed=11)
        if getattr(head, "d2t", None) is not None:
            chosen = torch.randperm(tiny.VOCAB, generator=torch.Generator().manual_seed(0))[:DRAFT_VOCAB].sort().values
            head.d2t.copy_(chosen - torch.arange(DRAFT_VOCAB))
            head.t2d.copy_(torch.isin(torch.arange(tiny.VOCAB), chosen))
        return self

    def save(self, folder, without=()):
        tensors = {name: x.clone() for name, x in self.head.state_dict().items() if not name.startswith(without)}
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        fields = json.loads(self.head.config.to_json_string())
        (folder / "config.json").write_text(json.dumps(fields))
        return folder

    def logits(self, text, path):
        with torch.no_grad():
            own = self.draft_logits(text, path)
        offsets = getattr(self.head, "d2t", None)
        if offsets is None:
            return own
        return torch.full((self.trunk.config.vocab_size,), -torch.inf).index_put(
            (torch.arange(len(offsets)) + offsets,), own
        )


class SpecForge(Judge):
    @staticmethod
    def write(trunk, folder, **changes):
        with warnings.catch_warnings(action="ignore"):
            from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

        own = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": DRAFT_VOCAB,
            "eagle_aux_hidden_state_layer_ids": [0, 1, 3],
        }
        config = transformers.LlamaConfig(**layer_fields(trunk) | own | changes)
        judge = SpecForge(trunk, LlamaForCausalLMEagle3(config), [0, 1, 3]).randomised()
        judge.save(folder)
        return judge

    def draft_logits(self, text, path):
        head = self.head
        before = head.project_hidden_states(states_at(self.trunk, text[:-1], self.boundaries))
        for length in range(len(path) + 1):
            after = torch.tensor([[*text[1:], *path[:length]]])
            positions = torch.arange(after.shape[1])[None]
            state = head.backbone(head.embed_input_ids(after), before, None, None, positions)[:, -1:]
            before = torch.cat([before, state], dim=1)
        return head.compute_logits(state)[0, 0]


class SpeculatorsEagle3(Judge):
    @staticmethod
    def write(trunk, folder, layers=None, **options):
        from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

        kind = transformers.Qwen3Config if layers else transformers.LlamaConfig
        config = Eagle3SpeculatorConfig(
            transformer_layer_config=kind(**layer_fields(trunk, **layers or {}), attn_implementation="eager"),
            draft_vocab_size=DRAFT_VOCAB,
            eagle_aux_hidden_state_layer_ids=[1, 2, 3],
            **options,
        )
        judge = SpeculatorsEagle3(trunk, Eagle3DraftModel(config), [1, 2, 3]).randomised()
        judge.head.embed_tokens.load_state_dict(trunk.model.embed_tokens.state_dict())
        judge.save(folder, without=("embed_tokens", "verifier"))
        return judge

    @staticmethod
    def load(trunk, folder):
        from speculators import SpeculatorModel, SpeculatorModelConfig

        config = SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        head = SpeculatorModel.from_pretrained(folder, config=config).float()
        return SpeculatorsEagle3(trunk, head, head.target_layer_ids)

    def draft_logits(self, text, path):
        """Its steps are teacher-forced from every position at once, and only the last origin's are of interest."""
        tokens = torch.tensor([[*text[1:], *path]])
        states = torch.nn.functional.pad(states_at(self.trunk, text[:-1], self.boundaries), (0, 0, 0, len(path)))
        steps = []
        with self.head.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits)):
            self.head(states, tokens, torch.zeros_like(tokens), ttt_steps=len(path) + 1)
        return steps[-1][0, len(text) - 2]


class ZLab(Judge):
    @staticmethod
    def write(trunk, folder, **changes):
        from dflash.model import DFlashDraftModel

        own = {
            "architectures": ["DFlashDraftModel"],
            "num_hidden_layers": 2,
            "num_target_layers": tiny.LAYERS,
            "block_size": 5,
            "dflash_config": {"mask_token_id": 299, "target_layer_ids": [0, 1, 3]},
        }
        config = transformers.Qwen3Config(**layer_fields(trunk) | own | changes)
        judge = ZLab(trunk, DFlashDraftModel(config), [1, 2, 4]).randomised()
        judge.save(folder)
        return judge

    def draft_logits(self, text, path):
        from dflash.model import extract_context_feature

        head = self.head
        states = self.trunk(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[text[-1], *[head.mask_token_id] * (head.block_size - 1)]])
        final = head(
            position_ids=torch.arange(len(text) - 1 + head.block_size)[None],
            noise_embedding=self.trunk.model.embed_tokens(block),
            target_hidden=extract_context_feature(states, head.target_layer_ids),
        )
        return head.compute_logits(final, self.trunk.lm_head)[0, 1 + len(path)]


class SpeculatorsDFlash(Judge):
    @staticmethod
    def write(trunk, folder, layers, **options):
        from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

        config = DFlashSpeculatorConfig(
            transformer_layer_config=transformers.Qwen3Config(
                **layer_fields(trunk, **layers), attn_implementation="eager"
            ),
            draft_vocab_size=DRAFT_VOCAB,
            aux_hidden_state_layer_ids=[0, 3],
            block_size=4,
            mask_token_id=299,
            **options,
        )
        judge = SpeculatorsDFlash(trunk, DFlashDraftModel(config), [0, 3]).randomised()
        judge.head.embed_tokens.load_state_dict(trunk.model.embed_tokens.state_dict())
        judge.save(folder, without=("embed_tokens", "verifier"))
        return judge

    def draft_logits(self, text, path):
        """It anchors a block wherever the loss is not masked, which must be a block's length from the end."""
        head = self.head
        tokens = torch.tensor([[*text, *[0] * head.block_size]])
        anchors = torch.arange(tokens.shape[1])[None] == len(text) - 1
        states = states_at(self.trunk, tokens[0].tolist(), self.boundaries)
        final = torch.zeros(*tokens.shape, self.trunk.config.hidden_size)
        logits = head._backbone_forward(states, tokens, anchors, final, torch.zeros_like(tokens), max_anchors=1)[1]
        return logits[0, len(path) + (0 if head.config.sample_from_anchor else 1)]


def paths_of(answer):
    """The drafts that lead to each node of an answer's tree."""
    choices = choices_of(answer)[0]
    paths = [[]]
    for origin in answer.draft_origins[1:]:
        parent, rank = divmod(origin, 4)
        paths.append([*paths[parent], choices[parent, rank].item()])
    return paths


def choices_of(answer):
    """Each node's four tokens, and their confidences."""
    tokens = torch.tensor(answer.draft_alternatives).reshape(-1, 3)
    confidences = torch.tensor(answer.draft_alternative_confidences).reshape(-1, 3)
    return (
        torch.column_stack([torch.tensor(answer.drafts), tokens]),
        torch.column_stack([torch.tensor(answer.draft_confidences), confidences]),
    )


def assert_tree_matches(judge, text, answer, tolerance=5e-4):
    """A token's probability depends on every logit."""
    tokens, confidences = choices_of(answer)
    expected = torch.stack([judge.logits(text, path) for path in paths_of(answer)]).softmax(-1)
    torch.testing.assert_close(confidences, expected.gather(1, tokens), rtol=tolerance, atol=0)
    torch.testing.assert_close(confidences, expected.topk(4).values, rtol=tolerance, atol=0)
