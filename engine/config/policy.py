"""A configuration made definite: `auto` chosen, every knob filled in, and what cannot work refused."""

import dataclasses
from typing import Any

from engine.config.speculation import DEFAULTS, KNOBS, Speculation, Strategy


@dataclasses.dataclass(frozen=True)
class Policy:
    strategy: Strategy
    window: int
    fixed_window: bool
    max_in_flight: int
    ngram_size: int
    ngram_min_match: int

    @property
    def uses_ngrams(self) -> bool:
        return self.strategy in ("ngram", "mtp-ngram", "draft")

    @property
    def recycles(self) -> bool:
        """A recycled guess is a match of one token."""
        return self.uses_ngrams and self.ngram_min_match == 1

    @property
    def uses_head(self) -> bool:
        return self.strategy in ("mtp", "mtp-ngram")


def resolve(server: Speculation, has_head: bool, request: Speculation | None = None) -> Policy:
    """Raises ValueError, in words, for what the server cannot do."""
    if request and (request.draft_head or request.draft_model or request.draft_boundaries):
        raise ValueError(
            "draft heads, their boundaries and draft models are set at start-up, and a request cannot name them"
        )
    strategy = server.strategy if request is None or "strategy" not in request.model_fields_set else request.strategy
    if strategy == "auto":
        prefers_draft = server.draft_model and not server.draft_head
        strategy = "draft" if prefers_draft else "mtp-ngram" if has_head else "ngram"
    if strategy == "draft" and not server.draft_model:
        raise ValueError("the strategy draft needs a draft model, and the server has no --draft-model")
    if strategy in ("mtp", "mtp-ngram") and not has_head:
        raise ValueError(f"the strategy {strategy} needs a draft head, and the server has loaded none")
    asked = request.knobs if request else {}
    if foreign := sorted(asked.keys() - KNOBS[strategy]):
        raise ValueError(f"the strategy {strategy} has no {foreign[0]}")
    knobs: dict[str, Any] = {name: (server.knobs | asked).get(name, default) for name, default in DEFAULTS.items()}
    policy = Policy(strategy, **knobs)
    if policy.ngram_min_match > policy.ngram_size:
        raise ValueError(f"ngram_min_match ({policy.ngram_min_match}) is above ngram_size ({policy.ngram_size})")
    return policy
