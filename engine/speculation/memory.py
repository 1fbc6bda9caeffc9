"""What proposers remember between requests. Each tenant has its own, and all of it together is bounded."""

import collections
from collections.abc import Hashable, Sequence

from engine.speculation.suffixes import SuffixIndex

LONGEST = 32  # The longest suffix matched in earlier replies.
TENANT_TOKENS = 50_000  # At about 500 bytes each. When they are reached, the older half goes.
ALL_TOKENS = 200_000  # Past these, the tenant that has been away longest is forgotten.
OVERHEAD = 100  # What a tenant counts as, in tokens, however little it has said.
BREAK = -1  # Stands between replies.


class Memory:
    """One tenant's. Only replies are kept: an agent's earlier prompts are in its next one."""

    def __init__(self) -> None:
        self.replies = SuffixIndex(LONGEST)
        self.weights: dict[Hashable, float] = {}
        self.successors: dict[
            int, tuple[Sequence[int], Sequence[float]]
        ] = {}  # What the model last liked after each token.
        self._tokens: list[int] = []

    @property
    def size(self) -> int:
        """In tokens. The vocabulary bounds the successors."""
        return OVERHEAD + self.replies.size + len(self.successors)

    def add(self, reply: Sequence[int]) -> None:
        self._tokens += [*reply[-TENANT_TOKENS // 2 :], BREAK]
        if len(self._tokens) > TENANT_TOKENS:  # Running requests keep the old index, in which their matches are.
            self._tokens, self.replies = self._tokens[-TENANT_TOKENS // 2 :], SuffixIndex(LONGEST)
        for token in self._tokens[self.replies.size :]:
            self.replies.add(token)


class Memories:
    def __init__(self) -> None:
        self._tenants: collections.OrderedDict[Hashable, Memory] = collections.OrderedDict()

    def of(self, tenant: Hashable) -> Memory:
        memory = self._tenants[tenant] = self._tenants.pop(tenant) if tenant in self._tenants else Memory()
        held = sum(each.size for each in self._tenants.values())
        while held > ALL_TOKENS and len(self._tenants) > 1:
            held -= self._tenants.popitem(last=False)[1].size
        return memory
