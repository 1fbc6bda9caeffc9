"""What a reader sees when several tokens are accepted at once."""

import itertools

import pytest

from engine.chat.parsers.parser import ReplyParser
from engine.config.sampling import Sampling
from engine.scheduler.request import Request, Token, Update
from engine.text.generation import Generation
from engine.window import LaneSettings

EOS = b"<eos>"


def spell(token):
    """Here tokens are their own bytes."""
    return b"" if token == EOS else token


def read(windows, stops=(), finish="length", parser=None):
    request, pieces = Request([1], 99, frozenset([EOS]), LaneSettings(logprobs=True), None), []
    generation = Generation(request, Sampling(stop=stops, logprobs=0), spell, parser)
    for number, window in enumerate(windows, 1):
        tokens = [Token(token, "ngram", -1.0, ()) for token in window]
        update = Update(request, tokens, finish if number == len(windows) else None, 0, 0, 0, (0, b""))
        pieces.append(generation.advance(update, 1))
        if pieces[-1].finish_reason:
            break
    return pieces


def test_nothing_past_a_stop_is_sent_or_counted():
    (piece,) = read([[b"a", b";", b"b", b"c", b"d"], [b"e"]], [";"])
    assert (piece.text, piece.finish_reason) == ("a", "stop")
    assert len(piece.logprobs) == 1
    assert len(piece.token_ids) == piece.timings.predicted_n == piece.timings.draft_n_accepted == 2


def test_the_start_of_a_stop_is_never_streamed():
    pieces = read([[b"x", b"EN"], [b"D", b"y"]], ["END"])
    assert [(piece.text, len(piece.logprobs)) for piece in pieces] == [("x", 1), ("", 0)]


def test_the_reasonings_logprobs_are_sent_and_a_stops_are_not():
    tokens = [b"a", b";", b"b", b"</think>", b"c", b";", b"d"]
    pieces = read([[token] for token in tokens], [";"], parser=ReplyParser("open", None, {}))
    assert [entry.token_id for piece in pieces for entry in piece.logprobs] == tokens[:5]
    assert (pieces[-1].finish_reason, pieces[-1].stop) == ("stop", ";")


def test_a_false_start_is_released():
    assert [piece.text for piece in read([[b"xEN"], [b"E"], [b"NE"]], ["END"])] == ["x", "EN", "ENE"]


@pytest.mark.parametrize("cut", range(7))
def test_overlapping_stops_give_the_same_text_however_it_is_cut(cut):
    pieces = read([[b"xabcde"[:cut]], [b"xabcde"[cut:]]], ["abcd", "bc"])
    assert "".join(piece.text for piece in pieces) == "xa"


def test_the_end_token_has_no_text():
    (piece,) = read([[b"ok", EOS]], finish="stop")
    assert (piece.text, piece.finish_reason) == ("ok", "stop")


def test_characters_cut_anywhere_arrive_whole():
    data = "鬱🦩é".encode()
    for first, second in itertools.combinations(range(len(data) + 1), 2):
        pieces = read([[data[:first]], [data[first:second]], [data[second:]]])
        assert "".join(piece.text for piece in pieces) == "鬱🦩é"


def test_a_character_that_never_completes_is_marked():
    assert read([[b"a\xe9"]])[0].text == "a\ufffd"
