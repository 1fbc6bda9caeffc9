import json

from bench.card.report import Report
from tests.helpers import ROOT, run_module


def test_the_whole_run_passes_in_the_emulator(cache_dir, tmp_path):
    done = run_module("bench.gpu", "--device", "cuda-emulator", "--cache-dir", cache_dir, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "gpu-result.json").read_text())
    assert (result["format"], result["failures"], result["skipped"]) == (1, [], [])
    released = json.loads((ROOT / "tests/compatibility/stored/gpu-result.json").read_text())
    assert released["format"] == result["format"]
    for section in released.keys() - {"format", "failures", "skipped", "tuning"}:
        assert set().union(*released[section]) <= set().union(*result[section]), "a field keeps its name"
    assert result["device"][0]["kind"] == "cuda-emulator"
    assert all(entry["passed"] for section in ("reference", "same_bits", "serving") for entry in result[section])
    assert result["serving"][0]["drafts_accepted"] > 0
    assert {entry["format"] for entry in result["layer"]} == {"Q4_K", "FP8"}
    assert {entry["choice"] for entry in result["sweep"]} == result["tuning"][0].keys()


def test_a_failure_or_the_deadline_loses_nothing_before_it(tmp_path):
    report = Report(tmp_path, seconds=1000)
    report.attempt("first", lambda: report.add("reference", {"passed": False}))
    report.attempt("second", lambda: 1 / 0)
    result = json.loads(report.path.read_text())
    assert result["reference"] == [{"passed": False}]
    assert result["failures"] == ["reference: passed False", "second: ZeroDivisionError: division by zero"]

    late = Report(tmp_path, seconds=-1)
    late.attempt("third", lambda: 1 / 0)
    assert (json.loads(late.path.read_text())["skipped"], late.failures) == (["third"], [])
