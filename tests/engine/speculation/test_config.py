import pytest

from engine import SettingsError, Speculation
from engine.api.openai.completions import TextBody
from engine.cli import flags
from engine.config.policy import resolve


def from_flags(*arguments):
    parser = flags.Parser("test", None)
    flags.add_fields(parser, "speculation", *Speculation.model_fields)
    return flags.read_settings(vars(parser.parse_args(arguments))).speculation


def test_flags_requests_and_python_build_the_same_configuration():
    body = TextBody.parse(
        b'{"prompt": "a", "speculation": {"strategy": "mtp-ngram", "window": 8, "fixed_window": true}}'
    )
    flagged = from_flags("--speculation", "mtp-ngram", "--speculative-window", "8", "--fixed-window")
    assert body.speculation == flagged == Speculation.mtp_ngram(window=8, fixed_window=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--speculative-window 64", "--speculative-window: the widest compiled window holds 63"),
        ("--speculation mtp --ngram-size 4", "the strategy mtp has no ngram_size"),
        ("--speculation off --fixed-window", "the strategy off has no fixed_window"),
        ("--speculation ngram --draft-head x", "the strategy ngram has no draft_head"),
        ("--speculation draft", "needs a --draft-model"),
        ("--ngram-size 2 --ngram-min-match 3", "is above ngram_size"),
        ("--max-in-flight 0", "--max-in-flight: input should be greater"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(SettingsError, match=message):
        from_flags(*arguments.split())


def test_auto_takes_the_best_of_what_is_loaded():
    assert resolve(Speculation.auto(), has_head=False).strategy == "ngram"
    assert resolve(Speculation.auto(), has_head=True).strategy == "mtp-ngram"
    assert resolve(Speculation.auto(draft_model="small"), has_head=False).strategy == "draft"


def test_a_request_inherits_what_it_does_not_say():
    policy = resolve(Speculation.ngram(window=9, ngram_size=5), False, Speculation(window=2))
    assert (policy.strategy, policy.window, policy.ngram_size) == ("ngram", 2, 5)


@pytest.mark.parametrize("asked", [Speculation.mtp(), Speculation.draft(), Speculation.draft("/some/model")])
def test_a_request_cannot_ask_for_what_is_not_loaded(asked):
    with pytest.raises(ValueError, match=r"needs|cannot name"):
        resolve(Speculation.auto(), False, asked)
