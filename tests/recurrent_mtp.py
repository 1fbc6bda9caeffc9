"""The MTP layers of Qwen3.5 and GLM-5.3-Flash, which transformers drops.

The judge is transformers' own text model with one layer that attends, behind the join that llama.cpp's graphs have.
"""

import copy

import torch

from tests import tiny


class OneStream(torch.nn.Module):
    """In place of a hyper-connection: the streams stay equal, and are a plain residual."""

    def forward(self, streams):
        count = streams.shape[2]
        return torch.ones(streams.shape[:3]), torch.eye(count).expand(*streams.shape[:2], -1, -1), streams[:, :, 0]


class MtpJudge(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        trunk = model.model.language_model
        config = copy.deepcopy(trunk.config)
        config.num_hidden_layers, config.layer_types = 1, [config.layer_types[2]]
        self.is_glm = config.model_type.startswith("glm")
        if self.is_glm:
            config.mlp_layer_types = ["sparse"]
        self.text = type(trunk)(config)
        if self.is_glm:
            self.text.layers[0].attn_hc = self.text.layers[0].ffn_hc = OneStream()
        self.enorm, self.hnorm = copy.deepcopy(trunk.norm), copy.deepcopy(trunk.norm)
        self.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        tiny.randomise(self.eval(), seed=7, gain=int(self.is_glm))

    def tensors(self):
        """Under the released checkpoints' names."""
        prefix = f"model.language_model.layers.{tiny.LAYERS}." if self.is_glm else "mtp."
        names = {"text.layers.0.": "", "text.norm.": "shared_head.norm."}
        if not self.is_glm:
            names = {"text.": "", "eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        tensors = {}
        for name, tensor in self.state_dict().items():
            for ours, theirs in names.items():
                name = name.replace(ours, theirs)
            if "embed_tokens" not in name:
                tensors[prefix + name] = tensor.clone()
        return tensors

    @torch.no_grad()
    def chain(self, model, tokens, drafts):
        """The logits for each draft after `tokens`, whose last is the trunk's newest choice."""
        trunk = model.model.language_model
        before = trunk(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        steps = []
        for count in range(len(drafts)):
            embedded = trunk.embed_tokens(torch.tensor([[*tokens[1:], *drafts[:count]]]))
            paired = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(before)], dim=-1))
            state = self.text(inputs_embeds=paired, use_cache=False).last_hidden_state[:, -1:]
            steps.append(model.lm_head(state)[0, 0])
            before = torch.cat([before, state], dim=1)
        return torch.stack(steps)
