import json
import xml.etree.ElementTree

import pytest

from bench.check import Difference, differences
from engine.text.generation import Logprob, Piece
from engine.window import Token
from tests.helpers import Process, run_module, served

# As the first release wrote it, less what no reader uses.
EARLIER = {"format": 1, "concurrency": 1, "servers": [{"rtt_ms": 20.0, "summary": "1+3 layers in float32"}]}
EARLIER["rows"] = [{"workload": "a|b.txt", "rtt_ms": 20.0, "strategy": "off", "tokens_per_second_by_repeat": [1e-3]}]


def test_the_driver_measures_a_matrix_beside_another_server(alphabet_model, cache_dir, tmp_path):
    model, corpus = ("--model", alphabet_model, "--cache-dir", cache_dir), tmp_path / "a|b.txt"
    corpus.write_text("one\ntwo\n")
    with served(alphabet_model, cache_dir, {"api_key": ["hush"]}, speculation="off") as url:
        matrix = "--split=2,2", "--rtt-ms=20", "--speculation=off,mtp", "--windows=3", "--concurrency=1,2"
        options = "--repeats=2", "--max-tokens=20", "--corpus", corpus, "--out", tmp_path, "--api-key", "hush"
        done = run_module("bench.run", *model, *matrix, *options, "--url", f"other={url}")
    assert (done.returncode, "tok/s" in done.stdout) == (0, True), done.stderr
    result = json.loads(text := (tmp_path / "driver-result.json").read_text())
    ways = [("off", None, 20), ("mtp", None, 20), ("mtp", 3, 20), ("other", None, None)]
    places = [
        (row["concurrency"], row["strategy"], row["window"], row["rtt_ms"], row["tokens"]) for row in result["rows"]
    ]
    assert (result["format"], places) == (1, [(crowd, *way, 80) for crowd in (1, 2) for way in ways])
    off, mtp, fixed, other = result["rows"][:4]
    assert off["tokens_per_trip"] == 1 < mtp["tokens_per_trip"]
    assert (fixed["same_text_as_plain"], other["same_text_as_plain"], "hush" in text) == (True, None, False)
    assert (fixed["drafts_by_source"], fixed["early_rejects"]) == ({"mtp": {"proposed": 56, "accepted": 56}}, 0)
    assert (tmp_path / "results.md").read_text().count("| a\\|b.txt | 20 | mtp |") == 4
    assert "mtp, requests 2, window 3" in xml.etree.ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()

    simulated = run_module("bench.simulate", "--like", tmp_path / "driver-result.json", "--cache-dir", cache_dir)
    assert f"| {off['tokens_per_second']:.1f} |" in simulated.stdout, simulated.stderr
    (earlier := tmp_path / "earlier.json").write_text(json.dumps(EARLIER | {"model": str(alphabet_model)}))
    compared = run_module("bench.run", "--compare", earlier, tmp_path)
    assert f"{off['tokens_per_second'] / 1e-3:.2f}x" in compared.stdout, compared.stderr
    assert "unknown: one repeat" in compared.stdout
    assert "is not a driver-result.json" in run_module("bench.run", "--compare", corpus, tmp_path).stderr


@pytest.mark.parametrize("rounding", [(), ("--residual-dtype", "bfloat16")])
def test_the_check_compares_splits_wires_and_strategies(checkpoint, cache_dir, rounding):
    model = "--model", checkpoint("llama")[1], "--cache-dir", cache_dir
    (corpus := checkpoint("llama")[1].with_name("prompts.txt")).write_text("one two one two")
    with Process(*model, "--listen", "127.0.0.1:0") as worker:
        peers = "--peers", worker.says(r"listening on (\S+),")[1], "--split", "1,3"
        done = run_module("bench.check", *model, *peers, "--corpus", corpus, "--max-tokens=20", *rounding)
        assert done.returncode == 0, done.stderr
    for line in (
        "same     split 1+3 against the whole model",
        "same     ngram with a fixed",
        "int8 wire",
        "skipped  mtp",
    ):
        assert line in done.stdout
    assert ("bfloat16 wire" in done.stdout) == (not rounding)  # It cannot change a residual that is bfloat16.


def test_a_difference_is_shown_with_its_margin():
    right = Piece(
        "", [1, 2, 3], [Logprob.of(Token(token, None, -0.5, [(token, -0.5), (9, -0.75)]), 2) for token in (1, 2, 3)]
    )
    found = [Piece("", tokens) for tokens in ([1, 2, 3], [1, 9, 8], [7])]
    assert list(differences([right] * 3, found)) == [
        Difference(1, 1, (2, 9), 0.25),
        Difference(2, 0, (1, 7), float("inf")),
    ]
