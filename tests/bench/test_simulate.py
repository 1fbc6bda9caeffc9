import contextlib
import json
import sys

import pytest

from bench import simulate
from bench.serving.workloads import INVENTORY, LIGHTHOUSE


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


def test_a_recorded_conversation_is_replayed_at_a_released_models_size(simulated):
    row = simulated("--model glm-4.7-flash --rtt-ms 25 --fixed 4,31 --three-trip")
    assert float(row["plain"]) == pytest.approx(1 / 0.027, rel=0.05), "a round trip, and 2.4 GB at 1,800 GB/s"
    assert float(row["plain"]) < float(row["three-trip"]) < float(row["ngram"])
    assert float(row["over that"]) > 0.95
