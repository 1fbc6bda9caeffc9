"""Which proposers each strategy has."""

from engine.config.policy import Policy
from engine.speculation.guesses import GuessTree
from engine.speculation.memory import TenantMemory
from engine.speculation.proposers.head import HeadProposer, HeadRecord
from engine.speculation.proposers.protocol import Proposer
from engine.speculation.proposers.recycled import RecycledProposer
from engine.speculation.proposers.suffix import SuffixProposer, Texts


def proposers_for(
    policy: Policy, guesses: GuessTree, memory: TenantMemory, head_record: HeadRecord, texts: Texts
) -> list[Proposer]:
    proposers: list[Proposer] = []
    if policy.uses_ngrams:
        proposers.append(SuffixProposer(guesses, memory, texts, policy.ngram_size))
    if policy.recycles:
        proposers.append(RecycledProposer(guesses))
    if policy.uses_head:
        proposers.append(HeadProposer(guesses, policy, head_record))
    return proposers
