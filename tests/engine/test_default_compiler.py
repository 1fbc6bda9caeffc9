"""The other tests turn XLA's optimiser down. This one runs the engine as users do, in a process of its own."""

import json
import os
import subprocess
import sys

import torch

from engine import Engine, Sampling, Speculation
from tests.helpers import ROOT, random_tokens
from tests.in_process import buckets
from tests.workers import worker_here

PROMPT = random_tokens(35) * 2
TOKENS = 40


def test_split_speculative_and_batched_equal_plain_and_transformers(checkpoint, cache_dir):
    model, folder = checkpoint("glm")
    command = [sys.executable, "-m", "tests.engine.test_default_compiler", folder, cache_dir]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, *others = map(json.loads, done.stdout.splitlines())
    expected = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=TOKENS, eos_token_id=None)
    assert [token for token, _ in plain] == expected[0, len(PROMPT) :].tolist()
    assert others == [plain] * 3, "every logprob has the same bits"


def main(folder, cache_dir):
    def start(strategy):
        speculation = Speculation(strategy=strategy, fixed_window=None if strategy == "off" else True)
        sampling = Sampling(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
        return llm.complete(PROMPT, sampling, speculation, cache_salt=os.urandom(8).hex())

    def show(reply):
        print(json.dumps([(entry.token_id, entry.logprob) for piece in reply for entry in piece.logprobs]))

    with (
        buckets(1, 24),
        worker_here(folder, cache_dir) as address,
        Engine(folder, cache_dir=cache_dir, peers=[address], max_batch=3) as llm,
    ):
        show(start("off"))
        for reply in [start(strategy) for strategy in ("off", "ngram", "mtp-ngram")]:
            show(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
