"""DSpark and DFlash 2 heads. Each runs a DFlash block, and then scores a row's tokens again given the token before.

That second step is cheap, so a tree takes it for every node, and its branches differ as the text's would.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from models.checkpoint.weights import Weights
from models.heads.config import DFlashConfig
from models.heads.dflash import DFlashHead
from models.heads.vocabulary import NEVER
from models.kernels.interface import Hidden, KernelContext
from models.layers.linear import Linear, Vocabulary

Logits = Float[Array, "rows draft_vocab"]
Memory = Float[Array, "rows memory_size"]  # What a node keeps of its path, besides its own token. Zeros at the root.
Prepared = Any  # Arrays with a line for each row of the blocks.


class Scorer(nnx.Module):
    memory_size = 0

    def prepare(self, states: Hidden, logits: Logits, context: KernelContext) -> Prepared:
        """All that does not depend on the token before."""
        raise NotImplementedError

    def __call__(
        self, prepared: Prepared, before: Int[Array, "rows"], memory: Memory, context: KernelContext
    ) -> tuple[Logits, Memory]:
        """For nodes, each with its own row's line of `prepared`, its token and its parent's memory."""
        raise NotImplementedError


class MarkovBias(Scorer):
    """DSpark's: the token before has a short code, from which one matrix gives a bias for every token."""

    def __init__(self, weights: Weights, config: DFlashConfig, draft_size: int) -> None:
        rank = config.markov_rank
        hidden = config.hidden_size
        kind = config.markov_head_type
        self.memory_size = rank if kind == "rnn" else 0
        self.codes = Vocabulary(weights, "markov_w1", config.vocab_size, rank, is_head=False)
        self.biases = Linear(weights, rank, {"markov_w2": draft_size or config.vocab_size}, precision="high")
        self.gate = Linear(weights, hidden + rank, {"gate_proj": rank}, bias=True) if kind == "gated" else None
        self.cell = Linear(weights, 2 * rank + hidden, {"joint_proj": 3 * rank}, bias=True) if kind == "rnn" else None

    def prepare(self, states: Hidden, logits: Logits, context: KernelContext) -> Prepared:
        return states, logits

    def __call__(
        self, prepared: Prepared, before: Int[Array, "rows"], memory: Memory, context: KernelContext
    ) -> tuple[Logits, Memory]:
        states, logits = prepared
        code = self.codes.embed(before)
        if self.gate is not None:
            code *= jax.nn.sigmoid(self.gate(jnp.concatenate([states, code], axis=1), context))
        if self.cell is not None:
            joined = self.cell(jnp.concatenate([memory, code, states], axis=1), context)
            keeping, update, output = jnp.split(joined, 3, axis=1)
            kept = jax.nn.sigmoid(keeping)
            memory = kept * memory + (1 - kept) * jnp.tanh(update)
            code = jnp.tanh(output)
        return self.biases(code, context, residual=logits), memory


class CandidateSelector(Scorer):
    """DFlash 2's: a row's best tokens alone stay. Each gains a product of its code, the row's and the last token's."""

    def __init__(self, weights: Weights, config: DFlashConfig) -> None:
        rank = config.selector_rank
        self.vocab_size = config.vocab_size
        self.top_k = config.selector_top_k
        self.codes_before = Vocabulary(weights, "predecessor_codebook", config.vocab_size, rank, is_head=False)
        self.codes_after = Vocabulary(weights, "successor_codebook", config.vocab_size, rank, is_head=False)
        self.row_codes = Linear(weights, config.hidden_size, {"hidden_projection": rank}, precision="high")

    def prepare(self, states: Hidden, logits: Logits, context: KernelContext) -> Prepared:
        scores, candidates = lax.top_k(logits, self.top_k)
        codes = self.codes_after.embed(candidates.ravel()).reshape(*candidates.shape, -1)
        return candidates, scores, codes * self.row_codes(states, context)[:, None]

    def __call__(
        self, prepared: Prepared, before: Int[Array, "rows"], memory: Memory, context: KernelContext
    ) -> tuple[Logits, Memory]:
        candidates, scores, codes = prepared
        scores += (codes * self.codes_before.embed(before)[:, None]).sum(axis=2)
        nothing = jnp.full((len(before), self.vocab_size), NEVER)
        return nothing.at[jnp.arange(len(before))[:, None], candidates].set(scores), memory


class ScoringHead(DFlashHead):
    def __init__(self, weights: Weights, config: DFlashConfig, draft_size: int) -> None:
        super().__init__(weights, config, draft_size)
        self.scorer: Scorer = (
            MarkovBias(weights / "markov_head", config, draft_size)
            if config.markov_rank
            else CandidateSelector(weights / "candidate_selector", config)
        )
