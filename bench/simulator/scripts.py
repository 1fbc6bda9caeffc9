"""What the simulator's models say: the target follows a script, and a stand-in drafts for it."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

ALTERNATIVE_SHARES = 0.53, 0.19, 0.09  # Of a drafter's misses, as measured for SmolLM2-135M against -360M.
FIRST_WRONG_TOKEN = 2**29  # No text has these.


class Script(Protocol):
    """A state stands for a whole context, and holds only integers."""

    def start(self, key: int) -> Any: ...

    def step(self, state: Any, token: int) -> Any: ...

    def choose(self, state: Any) -> int: ...


class Place(NamedTuple):
    text: int
    length: int
    detour: int = 0  # Zero while the context is the recorded one, and after that a hash of the wrong tokens.

    @property
    def is_right(self) -> bool:
        return not self.detour


class Replay:
    """Recorded texts, by the lane's key. After a wrong token it says something that no text has."""

    def __init__(self, texts: Sequence[Sequence[int]]) -> None:
        self._texts = texts

    def start(self, key: int) -> Place:
        return Place(key, length=0)

    def step(self, state: Place, token: int) -> Place:
        stays_right = state.is_right and self.choose(state) == token
        return Place(state.text, state.length + 1, 0 if stays_right else hash((state.detour, token)) | 1)

    def choose(self, state: Place) -> int:
        text = self._texts[state.text]
        return text[state.length] if state.is_right and state.length < len(text) else 2**30 + state.length


class Distribution(NamedTuple):
    """A drafter's first choice and its alternatives."""

    tokens: Sequence[int]
    confidences: Sequence[float]


class StandIn(Protocol):
    @property
    def max_depth(self) -> int:
        """Of a head's tree."""

    def distribution(self, script: Script, state: Any, depth: int) -> Distribution:
        """For the token after a context, of which a head has itself guessed the last `depth` tokens."""


@dataclasses.dataclass(frozen=True)
class Calibrated:
    """Sure at some positions and unsure at others, and right as often as it says."""

    acceptance_rate: float  # Of its first choice.
    decay: float = 1.0  # Multiplies that at each depth.
    max_depth: int = 8

    @staticmethod
    def with_chain(tokens: float, drafts: int) -> "Calibrated":
        """One whose chain of so many `drafts` brings so many `tokens` a trip, the model's own included."""
        low, high = 0.0, 1.0
        while high - low > 1e-6:
            rate = (low + high) / 2
            low, high = (rate, high) if sum(rate**depth for depth in range(drafts + 1)) < tokens else (low, rate)
        return Calibrated(acceptance_rate=low, max_depth=drafts)

    def distribution(self, script: Script, state: Any, depth: int) -> Distribution:
        choose = random.Random(hash(state))
        rate = self.acceptance_rate * self.decay**depth
        top = choose.betavariate(2 * rate + 1e-3, 2 * (1 - rate) + 1e-3)
        shares = [max(top, 1e-3)]
        shares += [min(share * (1 - top), top) for share in ALTERNATIVE_SHARES]
        # The last token is the one that it does not offer.
        tokens = [FIRST_WRONG_TOKEN + choose.randrange(2**20) for _ in range(len(shares) + 1)]
        missed = max(1 - sum(shares), 0)
        (right,) = choose.choices(range(len(tokens)), [*shares, missed])
        tokens[right] = script.choose(state)
        return Distribution(tokens[:-1], shares)


class Recorded:
    """A real draft model's distributions along the texts of a `Replay`.

    After a wrong token nothing was recorded, so there it is as sure as at some other place, of tokens that are wrong.
    """

    max_depth = 8

    def __init__(self, along_texts: Sequence[Mapping[int, Distribution]]) -> None:
        """For each text, by the length of the context."""
        self._along_texts = along_texts
        self._confidences = [each.confidences for text in along_texts for each in text.values()]

    def distribution(self, script: Script, state: Place, depth: int) -> Distribution:
        if state.is_right and state.length in self._along_texts[state.text]:
            return self._along_texts[state.text][state.length]
        choose = random.Random(hash(state))
        confidences = choose.choice(self._confidences)
        return Distribution([FIRST_WRONG_TOKEN + choose.randrange(2**20) for _ in confidences], confidences)
