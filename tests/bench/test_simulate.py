import contextlib
import json
import sys

import pytest

from bench import simulate
from bench.serving.workloads import INVENTORY, LIGHTHOUSE
from bench.simulator.hosts import stand_in_for
from bench.simulator.scripts import Place, Replay


@pytest.fixture
def simulated(checkpoint, cache_dir, tmp_path, monkeypatch, capsys):
    """From flags to the first row of the table."""
    call = {"function": {"name": "write", "arguments": json.dumps({"text": INVENTORY.replace("items", "stock")})}}
    messages = [
        {"role": "user", "content": INVENTORY},
        {"role": "assistant", "content": LIGHTHOUSE[:80], "tool_calls": [call]},
    ]
    (corpus := tmp_path / "mine.jsonl").write_text(json.dumps({"messages": messages}))
    monkeypatch.setattr(simulate.flags, "command", contextlib.nullcontext)

    def run(flags):
        files = ["--corpus", corpus, "--tokenizer", checkpoint("llama")[1], "--cache-dir", cache_dir]
        monkeypatch.setattr(sys, "argv", ["", *map(str, files), *flags.split()])
        simulate.main()
        lines = capsys.readouterr().out.splitlines()
        assert lines[0].startswith("Simulated")
        return dict(zip(*(line.strip("| ").split(" | ") for line in (lines[2], lines[4])), strict=False))

    return run


@pytest.mark.parametrize("head", ["eagle3", "dflash"])
def test_a_published_heads_tree_beats_its_chain_of_three(simulated, head):
    row = simulated(f"--rtt-ms 100 --speculation mtp --head {head} --fixed 3")
    assert float(row["over that"]) > 1.15
    assert 2.2 < float(row["over plain"]) / float(row["over that"]) < 2.8


@pytest.mark.parametrize(("head", "text", "published"), [("dflash2", "code", 5.5), ("dspark", "prose", 3.6)])
def test_a_stand_ins_chain_brings_the_published_tokens(head, text, published):
    stand_in = stand_in_for(head, text)
    length = 8000
    script = Replay([range(length)])
    trips = 0
    depth = 0
    for position in range(length):
        guess = stand_in.distribution(script, Place(0, position), depth).tokens[0]
        depth = depth + 1 if depth < stand_in.max_depth and guess == position else 0
        trips += depth == 0
    assert length / trips == pytest.approx(published, rel=0.04)


def test_a_scoring_head_gains_most_of_its_published_tokens_on_a_slow_link(simulated):
    row = simulated("--rtt-ms 100 --speculation mtp --head dspark --text code")
    assert 4.5 < float(row["over plain"]) < float(row["tokens per trip"]) <= 8


def test_a_recorded_conversation_is_replayed_at_a_released_models_size(simulated):
    row = simulated("--model glm-4.7-flash --rtt-ms 25 --fixed 4,31 --three-trip")
    assert float(row["plain"]) == pytest.approx(1 / 0.027, rel=0.05), "a round trip, and 2.4 GB at 1,800 GB/s"
    assert float(row["plain"]) < float(row["three-trip"]) < float(row["ngram"])
    assert float(row["over that"]) > 0.95
