import collections
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import Speculation
from engine.config.policy import resolve
from engine.speculation import memory
from engine.speculation.build import speculation_library
from engine.speculation.cost_model import QUIET, CostModel, Traffic, WindowLoad, knots_through
from engine.speculation.guesses import ROOT_ID, SOURCES, DraftDistributions, GuessTree
from engine.speculation.memory import Memories, SuffixIndex
from engine.speculation.proposers.head import HeadRecord
from engine.speculation.proposers.strategies import proposers_for
from engine.speculation.proposers.suffix import Texts
from engine.speculation.selection import select
from engine.window import SegmentOutput

FREE_ROWS = CostModel(knots_through({1: 0.01, 4096: 0.01}), decode_rows=64)


@pytest.fixture(scope="module")
def library(cache_dir):
    return speculation_library(cache_dir)


@pytest.fixture
def tree_after(library):
    def make(text, speculation, depth=10**6):
        tenant = Memories(library).of("tenant")
        policy = resolve(speculation, has_head=True)
        tree = GuessTree(tenant, policy, list(text), end=len(text) + depth)
        proposers_for(policy, tree, tenant, HeadRecord(), Texts(list(text)))
        return tree

    return make


def distributions(*each):
    """From a dict of each place's tokens and their confidences."""
    padded = [[*own.items(), *[(0, 0.0)] * (4 - len(own))] for own in each]
    tokens, confidences = zip(*(own[0] for own in padded), strict=True)
    alternatives, shares = zip(*(pair for own in padded for pair in own[1:]), strict=True)
    return DraftDistributions(tokens, confidences, alternatives, shares)


def chain_of(tree, count):
    chain, _ = tree.chain(count, WindowLoad())
    return bytes(token for _, _, token, _ in chain), [SOURCES[source] for *_, source in chain]


def chosen(tree, costs=FREE_ROWS, traffic=QUIET):
    """The guesses and the load of a leading window."""
    occasion = {"traffic": traffic, "slack": 1.0, "now": 0.0, "most_rows": 64, "decoding": 1, "may_shorten": False}
    guesses, load = select([tree], costs, WindowLoad(1, 0, 1), **occasion)
    return guesses[0] if guesses else [], load


def next_tokens(text, context, longest):
    """By brute force: the longest suffix of `context` that something follows in `text`, and how often each does."""
    for length in range(min(longest, len(context)), 0, -1):
        if found := [text[end] for end in range(length, len(text)) if text[end - length : end] == context[-length:]]:
            return length, collections.Counter(found)
    return 0, {}


@pytest.mark.parametrize("seed", range(20))
def test_the_index_finds_the_longest_suffix(library, seed):
    choose = random.Random(seed)
    longest = choose.choice([1, 3, 8, 100])
    text = []
    index = SuffixIndex(library, longest)
    for _ in range(120):
        text.append(choose.randrange(2 + seed % 4))
        index = index.copy().extend(text[-1:])
        context = list(text)
        for _ in range(3):
            found = index.next_tokens(context)
            length, counts = next_tokens(text, context, longest)
            assert [counts[token] for token, own in found if own == length] == sorted(counts.values())[:-4:-1]
            assert len(dict(found)) == len(found)
            context.append(choose.randrange(3))


def hear_chain(tree, chain):
    tree.add_tree([0, *range(0, 4 * len(chain.tokens) - 4, 4)], chain)


def test_the_commonest_and_then_the_latest_continuation_wins_and_short_matches_can_be_refused(tree_after):
    assert chain_of(tree_after(b"ab1 ab2-ab", Speculation.ngram()), 2)[0] == b"2-"
    assert chain_of(tree_after(b"ab1 ab1.ab2-ab", Speculation.ngram()), 1)[0] == b"1"
    assert chain_of(tree_after(b"ab1 ab2-ab", Speculation.ngram(ngram_min_match=3)), 2)[0] == b""


def test_an_ngram_is_looked_up_with_the_anchor(tree_after):
    tree = tree_after(b"the quick fox; ?", Speculation.mtp_ngram())
    hear_chain(tree, distributions(*({token: 0.9} for token in b"qu")))
    assert chain_of(tree, 5) == (b"quick", ["mtp"] * 2 + ["ngram"] * 3)


def test_an_ngram_miss_does_not_silence_the_head(tree_after):
    tree = tree_after(b"abc", Speculation.mtp_ngram())
    hear_chain(tree, distributions(*({token: 0.5} for token in b"xyz")))
    assert chain_of(tree, 9)[0] == b"xyz"


@pytest.mark.parametrize(
    ("text", "order"), [(b"a long and exact match. a long and exact ma", b"tX"), (b"at ma", b"Xt")]
)
def test_a_match_and_an_anchor_that_disagree_are_both_offered(tree_after, text, order):
    tree = tree_after(text, Speculation.mtp_ngram(), depth=1)
    tree.add_distributions([ROOT_ID], distributions({ord("X"): 0.6}))
    assert bytes(token for _, _, token, _ in chosen(tree)[0])[:2] == order


def test_a_conflict_is_counted_by_its_match_and_its_outcome(tree_after):
    tree = tree_after(b"abcde! abcde", Speculation.mtp_ngram())
    tree.add_distributions([ROOT_ID], distributions({ord("?"): 0.5}))
    tree.commit([ord("!")], conflicts := collections.Counter())
    assert conflicts == {(4, "ngram"): 1}


@pytest.mark.parametrize("truth", [(0.7, 0.2), (0.3, 0.05)])
def test_probabilities_become_calibrated(tree_after, truth):
    tree = tree_after(b"a", Speculation.mtp())
    choose = random.Random(0)
    firsts = []
    boths = []
    for _ in range(600):
        tree.add_distributions([ROOT_ID], distributions({0: 0.5, 1: 0.1}))
        firsts.append(tree.chain(1, WindowLoad())[1].tokens)
        boths.append(chosen(tree)[1].tokens - 1)
        tree.commit(choose.choices(range(3), [*truth, 1 - sum(truth)]), collections.Counter())
    assert (sum(firsts[100:]) / 500, sum(boths[100:]) / 500) == pytest.approx((truth[0], sum(truth)), abs=0.05)


def test_what_the_model_liked_after_a_token_is_guessed_when_it_recurs(tree_after):
    tree = tree_after(b"xa", Speculation.ngram())
    tree.recycle(list(b"ab"), distributions({ord("b"): 0.7, ord("c"): 0.2}, {ord("d"): 0.9}))
    guessed = [(chr(token), SOURCES[source]) for _, _, token, source in chosen(tree)[0]]
    assert guessed == [(token, "recycled") for token in "bcd"]


@pytest.mark.parametrize("seed", range(10))
def test_the_chosen_width_is_the_best_by_the_cost_models_own_rate(tree_after, seed):
    """The C++ has its own copy of the formulas."""
    choose = random.Random(seed)
    per_row = choose.uniform(0.0005, 0.004)
    costs = CostModel(
        knots_through({1: 0.01, 64: 0.01 + 63 * per_row}), 64, per_context=1e-6, link=choose.random() / 20
    )
    costs.host, costs.host_per_row, costs.link_per_row, costs.busiest, costs.scale = 1e-3, 1e-4, 2e-4, 0.6, 1.2
    costs.stalls.hazard = choose.choice([0, 0.05])
    costs.stalls.seconds = 0.03
    costs.cold_starts.seconds = choose.choice([0, 0.005])
    costs.cold_starts.open_rows = 6
    costs.cold_starts.flying_rows = 2
    traffic = choose.choice([QUIET, Traffic(busy=0.02, tokens=2, latency=0.05)])
    tree = tree_after(b"a", Speculation.mtp())
    hear_chain(tree, distributions(*({token: 0.85} for token in range(20))))
    by_width = [tree.chain(drafts, WindowLoad(1, 0, 1))[1] for drafts in range(21)]
    assert chosen(tree, costs, traffic)[1] == pytest.approx(max(by_width, key=lambda load: costs.rate(load, traffic)))


def test_what_is_remembered_is_bounded(library, monkeypatch):
    monkeypatch.setattr(memory, "TENANT_TOKENS", 100)
    monkeypatch.setattr(memory, "ALL_TOKENS", 1000)
    memories = Memories(library)
    for number in range(200):
        for tenant in "regular", number:
            memories.of(tenant).add_reply([number] * 30)
    assert 50 <= memories.of("regular").history().result().size <= 100
    assert (memories.of(199).history().result().size, memories.of(190).history()) == (31, None)


def test_a_request_costs_no_more_for_other_tenants_or_a_long_history(library, monkeypatch):
    memories = Memories(library)
    for salt in range(6000):
        memories.of(salt).add_reply([salt])
    memories.of("regular").add_reply(range(20_000))
    history = memories.of("regular").history().result()

    counted = []
    size = memory.TenantMemory.size
    monkeypatch.setattr(memory.TenantMemory, "size", property(lambda own: counted.append(own) or size.fget(own)))
    memories.of("regular").add_reply([7, 70, 700])
    assert memories.of("regular").history().result() is history
    assert history.next_tokens([7, 70])[0] == (700, 2)
    assert len(set(counted)) == 1


def test_a_reply_that_ends_while_the_history_is_being_indexed_is_not_lost(library):
    with ThreadPoolExecutor(1) as executor:
        executor.submit((released := threading.Event()).wait)
        tenant = Memories(library, executor).of("tenant")
        tenant.add_reply(range(5000))
        tenant.add_reply([7, 70, 700])
        assert not tenant.history().done()
        released.set()
    assert tenant.history().result().size == 5001 + 4


def test_a_long_conversation_is_indexed_once(library):
    tenant = Memories(library).of("tenant")
    first = tenant.index(range(2000), 32, resumes=True)
    tenant.keep_idle(range(2000), first)
    assert tenant.index(range(2100), 32, resumes=True).result() is first.result()
    assert first.result().size == 2100


def test_a_long_prompt_is_indexed_on_another_thread_and_votes_once_it_has_caught_up(library):
    text = list(range(1000))
    policy = resolve(Speculation.ngram(), has_head=False)
    with ThreadPoolExecutor(1) as executor:
        executor.submit((released := threading.Event()).wait)
        tenant = Memories(library, executor).of("tenant")
        tree = GuessTree(tenant, policy, text, end=10**6)
        suffixes, _ = proposers_for(policy, tree, tenant, HeadRecord(), Texts(tuple(text)))
        for token in 5, 6:
            text.append(token)
            tree.commit([token], collections.Counter())
            suffixes.on_output(SegmentOutput((), ()), (), text, True)
        assert chain_of(tree, 3)[0] == b""
        released.set()
    suffixes.on_output(SegmentOutput((), ()), (), text, False)
    assert chain_of(tree, 3)[0] == bytes([7, 8, 9])


def test_with_no_compiler_there_is_a_warning_and_no_library(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert speculation_library(tmp_path) is None
    assert "no-such-compiler was not found; no tokens will be guessed" in caplog.text
