import json

from tests.helpers import Process, run_module


def test_the_driver_measures_its_own_stages_beside_another_server(alphabet_model, cache_dir, tmp_path):
    model, corpus = ("--model", alphabet_model, "--cache-dir", cache_dir), tmp_path / "mine.txt"
    corpus.write_text("one\ntwo\n")
    with Process(*model, "--port", 0) as other:
        options = ["--rtt-ms", "20", "--speculation", "off,mtp", "--repeats", "2", "--max-tokens", "20"]
        done = run_module(
            "bench.run", *model, *options, "--url", f"other={other.url()}", "--corpus", corpus, "--out", tmp_path
        )
    assert done.returncode == 0, done.stderr
    assert "tok/s" in done.stdout
    result = json.loads((tmp_path / "driver-result.json").read_text())
    off, mtp, other = result["rows"]
    assert result["format"] == 1
    assert [(row["workload"], row["strategy"], row["rtt_ms"], row["tokens"]) for row in result["rows"]] == [
        ("mine.txt", "off", 20, 80),
        ("mine.txt", "mtp", 20, 80),
        ("mine.txt", "other", None, 80),
    ]
    assert off["tokens_per_trip"] == 1 < mtp["tokens_per_trip"]
    assert (mtp["same_text_as_plain"], other["same_text_as_plain"]) == (True, None)
    simulated = run_module("bench.simulate", "--like", tmp_path / "driver-result.json", "--cache-dir", cache_dir)
    assert f"| {off['tokens_per_second']:.1f} |" in simulated.stdout, simulated.stderr
