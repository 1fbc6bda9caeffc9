from bench import drafts
from tests.in_process import run_main


def test_a_model_that_drafts_for_itself_is_always_right(alphabet_model, cache_dir, tmp_path, capsys):
    (corpus := tmp_path / "prompts.txt").write_text("one\ntwo")
    models = "--model", alphabet_model, "--draft-model", alphabet_model, "--cache-dir", cache_dir
    done = run_main(drafts.main, *models, "--corpus", corpus, "--max-tokens", 46, "--rtt-ms", 100)
    assert done.returncode == 0, done.stderr
    printed = capsys.readouterr().out
    assert "Recorded: 92 tokens." in printed
    assert "| Tokens a trip | 1.96 | 3.00 | 5.00 | 9.00 | 15.00 | 22.50 | 45.00 |" in printed
    assert float(printed.splitlines()[-1].split("|")[4]) > 3
