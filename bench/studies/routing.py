"""Records which experts a trained model's rows choose. transformers runs the model, and is imported only here."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from engine.errors import SettingsError

Choices = Bool[np.ndarray, "rows layers experts"]


class Routed(NamedTuple):
    text: Choices
    siblings: list[Choices]  # At each fork, of the model's likeliest next tokens.


class Router:
    def __init__(self, model: str, revision: str | None) -> None:
        try:
            self._torch = importlib.import_module("torch")
            transformers = importlib.import_module("transformers")
        except ImportError as error:
            raise SettingsError(f"this study needs {error.name}; install farstage[dev]") from None
        self._top_k = getattr(
            transformers.AutoConfig.from_pretrained(model, revision=revision), "num_experts_per_tok", 0
        )
        if not self._top_k:
            raise SettingsError(f"{model} has no experts")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model, revision=revision)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype="float32")
        self.vocab_size: int = self._model.config.vocab_size

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def route(self, tokens: Sequence[int], forks: Sequence[int] = (), branches: int = 0) -> Routed:
        """After each position in `forks`, so many siblings follow the text, and do not see each other."""
        torch = self._torch
        with torch.inference_mode():
            output = self._model(torch.tensor([tokens]), output_router_logits=True, use_cache=True)
            text = self._choices(output)
            if not forks:
                return Routed(text, [])
            parents = torch.tensor(forks).repeat_interleave(branches)
            sees_text = torch.arange(len(tokens)) <= parents[:, None]
            sees = torch.cat([sees_text, torch.eye(len(parents), dtype=torch.bool)], dim=1)
            # The body alone, since the whole model's loss for balancing experts cannot read such a mask.
            output = self._model.model(
                output.logits[0, list(forks)].topk(branches).indices.reshape(1, -1),
                attention_mask=torch.where(sees, 0.0, -torch.inf)[None, None],
                position_ids=parents[None] + 1,
                cache=output.past_key_values,
                output_router_logits=True,
            )
            return Routed(text, np.split(self._choices(output), len(forks)))

    def _choices(self, output: Any) -> Choices:
        logits = self._torch.stack(list(output.router_logits), dim=1).numpy()
        chosen = np.zeros(logits.shape, bool)
        np.put_along_axis(chosen, np.argsort(-logits, axis=-1)[..., : self._top_k], True, axis=-1)
        return chosen
