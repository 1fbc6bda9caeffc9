"""A pipeline as its client sees it, and workers behind links that a test can stall."""

import contextlib
import itertools

import openai

from engine.config.speculation import Speculation
from tests.helpers import free_port, metric, random_tokens, wait_for
from transport.emulator import Emulator, Link

PROMPT, COUNT = random_tokens(200) * 2, 70
SAMPLING = {"temperature": 0.7, "seed": 5, "frequency_penalty": 0.1}
GUESSING = Speculation.ngram(fixed_window=True).model_dump(exclude_none=True)


class Worker:
    """Behind a link that the test can stall, which decides where in a reply a fault falls."""

    def __init__(self, run, stack):
        """`run(address)` is a context in which the worker lives."""
        self._run, self._listen = run, f"127.0.0.1:{free_port()}"
        self.link = stack.enter_context(contextlib.closing(Emulator(self._listen, Link(rtt_ms=2))))
        self.address = self.link.address
        self._life = stack.enter_context(contextlib.ExitStack())
        self.start()

    def start(self):
        self.process = self._life.enter_context(self._run(self._listen))

    def kill(self):
        self._life.close()
        self.link.flowing.set()


class Cluster:
    """As a client sees it."""

    def __init__(self, url, workers):
        self.url, self.workers, self._salts = url, workers, itertools.count()
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def stream(self, salt=None, speculation="off"):
        extra = {"ignore_eos": True, "return_token_ids": True, "speculation": speculation}
        extra["cache_salt"] = salt or str(next(self._salts))
        return self._client.completions.create(
            model="", prompt=PROMPT, max_tokens=COUNT, stream=True, extra_body=extra, **SAMPLING
        )

    def reply(self, **fields):
        """Its tokens, and how many of the prompt's were cached."""
        chunks = list(self.stream(**fields))
        return tokens_of(chunks), chunks[-1].timings["cache_n"]

    def caught(self, worker, phase, **fields):
        """A reply's first tokens and the rest of its stream, with its windows held up before that worker."""
        if phase == "prefill":
            worker.link.flowing.clear()
        stream = self.stream(**fields)
        first = tokens_of([next(stream)]) if phase == "decode" else []
        worker.link.flowing.clear()
        wait_for(lambda: metric(self.url, "farstage_windows_in_flight"))
        return first, stream

    def recoveries(self, kind):
        return metric(self.url, f'farstage_recoveries_total{{kind="{kind}"}}')


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.choices[0].token_ids]
