"""Workers on threads of this process, and stages with no weights to put in them."""

import contextlib
import secrets
from unittest import mock

import numpy as np

from engine.cluster.worker import Worker
from engine.config.settings import HostSettings
from engine.stage import outputs
from engine.stage import packed_window as columns
from engine.stage.host import Host
from engine.stage.interface import Activations, Provenance
from models.limits import PAGE_SIZE

FAKE_TOKENS = 4  # So few that n-grams find matches, of which some are right.
FAKE_SECONDS = 0.001


@contextlib.contextmanager
def worker_here(model, cache_dir, address="127.0.0.1:0", head=None, join_as=None, **settings):
    """Yields its address. It spares a test the imports of a new process, and sees the test's patches."""
    settings = HostSettings(model=model, cache_dir=cache_dir, **settings)
    with (
        contextlib.closing(Host(settings, head and str(head))) as host,
        contextlib.closing(Worker(host, address, join_as=join_as)) as worker,
    ):
        yield worker.address


def fake_stages():
    """Within this, every host of this process loads a `FakeStage`. Links, workers and stage 0 are the real ones."""
    return mock.patch.object(Host, "load", lambda host, assignment, _: FakeStage(host.checkpoint.config, assignment))


class FakeStage:
    """A layer's KV is a hash of the context, so a slot lost on any stage changes the text, and a new cut does not."""

    asynchronous = False

    def __init__(self, config, assignment):
        self.config = config
        self.assignment = assignment
        self.input_width = config.hidden_size
        self.identity = secrets.randbits(64)
        self.streams = False
        self._kv = np.zeros((assignment.pages * PAGE_SIZE, len(assignment.layers)), int).tolist()
        self.provenance = Provenance("fake")
        self._record_sizes = {f"kv/{layer}": 8 * PAGE_SIZE for layer in assignment.layers}

    def record_sizes(self, page):
        return self._record_sizes

    def read_page(self, page):
        by_layer = np.array(self._kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE], np.int64).T
        return lambda: {name: layer.tobytes() for name, layer in zip(self._record_sizes, by_layer, strict=True)}

    def write_page(self, page, records):
        by_layer = np.array([np.frombuffer(records[name], np.int64) for name in self._record_sizes])
        self._kv[page * PAGE_SIZE : (page + 1) * PAGE_SIZE] = by_layer.T.tolist()

    def submit(self, window, x, seconds=()):
        for source, target in window.moves.tolist():
            self._kv[target] = self._kv[source].copy()
        y = np.zeros((window.count, self.config.hidden_size), np.float32)
        for line, row in enumerate(window.rows.tolist()):
            state = row[columns.TOKEN] if x is None else int(x[line, 0])
            for layer, before in enumerate(self._kv[row[columns.PARENT_SLOT]]):
                state = hash((state, before if row[columns.POSITION] else 0)) % 2**24  # Which float32 holds exactly.
                self._kv[row[columns.SLOT]][layer] = state
            y[line] = state
        return Activations(window, y, [*seconds, FAKE_SECONDS])

    def collect(self, submitted):
        if self.assignment.layers.stop < self.config.num_hidden_layers:
            return submitted
        window, y, seconds = submitted
        answers = np.zeros((len(window.sampled), outputs.answer_columns(window.top_logprobs)), np.int32)
        answers[:, outputs.LANE] = window.rows[window.sampled, columns.LANE]
        answers[:, outputs.SLOT] = window.rows[window.sampled, columns.SLOT]
        answers[:, outputs.TOKEN] = y[window.sampled, 0] % FAKE_TOKENS
        return outputs.PackedOutput(window.id, answers, outputs.NO_DRAFTS, b"", seconds)
