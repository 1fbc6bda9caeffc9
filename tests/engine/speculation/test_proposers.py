import collections
import random

import pytest

from engine import Speculation
from engine.speculation.policy import resolve
from engine.speculation.proposer import Proposer
from engine.speculation.suffixes import SuffixIndex


def followers(text, context, longest):
    """By brute force: the longest suffix of `context` that something follows in `text`, and all that do."""
    for length in range(min(longest, len(context)), 0, -1):
        if found := {text[end] for end in range(length, len(text)) if text[end - length : end] == context[-length:]}:
            return length, found
    return None


@pytest.mark.parametrize("seed", range(20))
def test_the_index_finds_the_longest_suffix(seed):
    choose = random.Random(seed)
    longest, text = choose.choice([1, 3, 8, 100]), []
    index = SuffixIndex(longest)
    for _ in range(120):
        text.append(choose.randrange(2 + seed % 4))
        index.add(text[-1])
        match, context = index.match, list(text)
        for _ in range(3):
            found, expected = index.continuation(match), followers(text, context, longest)
            assert (found is None) == (expected is None)
            if found:
                assert (found.length, found.unanimous) == (expected[0], len(expected[1]) == 1)
                assert found.token in expected[1]
            context.append(choose.randrange(3))
            match = index.advance(match, context[-1])


def proposer_after(text, speculation, conflicts=None):
    proposer = Proposer(resolve(speculation, has_mtp=True), conflicts)
    proposer.read(list(text), len(text))
    return proposer


def proposed(proposer, count):
    drafts = [draft for _, draft in zip(range(count), proposer.propose([]), strict=False)]
    return bytes(draft.token for draft in drafts), [draft.source for draft in drafts]


def test_the_latest_continuation_wins_and_short_matches_can_be_refused():
    assert proposed(proposer_after(b"ab1 ab2-ab", Speculation.ngram()), 2)[0] == b"2-"
    assert proposed(proposer_after(b"ab1 ab2-ab", Speculation.ngram(ngram_min_match=3)), 2)[0] == b""


def test_an_ngram_is_looked_up_with_the_anchor():
    proposer = proposer_after(b"the quick fox; ?", Speculation.mtp_ngram())
    proposer.hear(b"qu", [0.9, 0.9])
    assert proposed(proposer, 5) == (b"quick", ["mtp", "mtp", "ngram", "ngram", "ngram"])


def test_an_ngram_miss_does_not_silence_mtp():
    proposer = proposer_after(b"abc", Speculation.mtp_ngram())
    proposer.hear(b"xyz", [0.5] * 3)
    assert proposed(proposer, 9)[0] == b"xyz"


@pytest.mark.parametrize(("text", "winner"), [(b"a long and exact match. a long and exact ma", b"t"), (b"at ma", b"X")])
def test_a_long_match_overrules_the_anchor_and_a_short_one_does_not(text, winner):
    proposer = proposer_after(text, Speculation.mtp_ngram())
    proposer.hear(b"X", [0.6])
    assert proposed(proposer, 1)[0] == winner


def test_a_conflict_is_counted_by_its_match_and_its_outcome():
    proposer = proposer_after(b"abcde! abcde", Speculation.mtp_ngram(), conflicts := collections.Counter())
    proposer.hear(b"?", [0.5])
    proposer.commit(ord("!"))
    assert conflicts == {(4, "ngram"): 1}
