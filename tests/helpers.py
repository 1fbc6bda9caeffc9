"""What many tests do: run a stage, read a reply, start a process, wait for something."""

import contextlib
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import httpx
import jax
import numpy as np
import torch

from engine.api.server import in_background
from engine.config.settings import EndpointSettings, HostSettings, Settings
from engine.core.service import Service
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.outputs import unpack_output
from engine.stage.packer import Packer
from engine.window import LaneSettings, Segment, Window, pages_for
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import load, tensors_of
from models.kernels.build_lock import FOLDER as BUILDS
from models.sharding import Shard
from models.trunk import Trunk
from tests import tiny
from tests.forked import Forked

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 120


def quiet(*_):
    """Progress that no one sees."""


class Stages:
    """A pipeline in this process, with no links. Compiling is most of a test, so by default it has one bucket."""

    def __init__(
        self, model, cache_dir, cuts=(), dtype="float32", tuned=True, mtp=False, buckets=(64,), adapt=None, **fields
    ):
        """`adapt(machine)` may pass the machine off as another. `fields` are the host's or the assignment's.

        With `mtp` it loads the model's own head, and with `draft_head` the one there.
        """
        draft_head = fields.pop("draft_head", None)
        own = {name: fields.pop(name) for name in fields.keys() & HostSettings.model_fields.keys()}
        host = Host(HostSettings(model=model, cache_dir=cache_dir, **own), draft_head and str(draft_head))
        if not tuned:
            host.machine.selector.cpu_library = None
        if adapt:
            adapt(host.machine)
        ends = [0, *cuts, host.checkpoint.config.num_hidden_layers]
        self.stages = []
        for start, end in zip(ends, ends[1:], strict=False):  # noqa: RUF007
            head = "native" if mtp and end == ends[-1] else ""
            if draft_head:
                head = host.head.identity
                fields.setdefault("boundaries", host.head.boundaries)
            fields.setdefault("states", 6 if host.checkpoint.config.delta_shape(Shard()) else 0)
            assignment = Assignment(range(start, end), dtype, pages=64, lanes=4, max_context=256, head=head, **fields)
            with mock.patch("engine.stage.input_batch.BUCKETS", buckets):
                self.stages.append(host.load(assignment, quiet))
        self._config = host.checkpoint.config
        self._packer = Packer(assignment, self._config.vocab_size)

    def run(self, *segments, cancelled=(), **moves):
        """`cancelled` are the slots of rows that the stages take out."""
        sent = self._packer.pack(Window(0, segments, **moves))
        packed, _ = sent.packed.without(cancelled)
        x = None
        for stage in self.stages[:-1]:
            x = stage.collect(stage.submit(packed, x)).x
        last = self.stages[-1]
        return unpack_output(last.collect(last.submit(packed, x)), sent, last.output_width).answers

    def top(self, tokens, chunks, streamed=0):
        """The 20 likeliest tokens after each token, and their logprobs, from windows of these sizes."""
        table, start, answers = list(range(40, 40 - pages_for(len(tokens)), -1)), 0, []
        for size in chunks:
            answers += self.run(
                chain(tokens[start : start + size], start, table, lane=1, streamed=max(streamed - start, 0))
            )
            start += size
        ids, logprobs = (
            [value for a in answers for value in getattr(a, name)] for name in ("top_tokens", "top_logprobs")
        )
        return np.reshape(ids, (-1, 20)), np.reshape(logprobs, (-1, 20))


def assert_matches(model, tokens, ids, logprobs, tolerance):
    expected = tiny.logprobs_of(model, tokens)
    np.testing.assert_allclose(logprobs, np.take_along_axis(expected, ids, 1), atol=tolerance)
    np.testing.assert_allclose(logprobs, -np.sort(-expected)[:, :20], atol=tolerance)


def assert_same_model(ours, original):
    """Two checkpoints have the same maths, and the same values in every tensor that the model reads."""
    assert ours.fingerprint == original.fingerprint
    config = original.config
    for name in tensors_of(lambda weights: Trunk(weights, config, range(config.num_hidden_layers)), original.tensors):
        np.testing.assert_array_equal(ours.tensors.values(name), original.tensors.values(name), err_msg=name)


def oracle_chain(model, tokens, drafts):
    """transformers' logits for each of the MTP drafts after `tokens`, whose last is the trunk's newest choice."""
    layer = tiny.mtp_oracle(model).layers[0]
    steps = []
    after = tokens[1:]
    with torch.no_grad():
        before = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for draft in drafts:
            embedded = model.model.embed_tokens(torch.tensor([after]))
            positions = torch.arange(1, len(after) + 1)[None]
            mask = torch.full((len(after), len(after)), -torch.inf).triu(1)[None, None]
            if model.config.model_type == "glm_moe_dsa":  # Its layer needs the mask that its own model makes.
                paired = layer.eh_proj(torch.cat([layer.enorm(embedded), layer.hnorm(before)], dim=-1))
                alone = {"layers": torch.nn.ModuleList([layer.mtp_block]), "norm": layer.post_norm}
                with mock.patch.dict(model.model._modules, alone):
                    states = model.model(inputs_embeds=paired, position_ids=positions, use_cache=False)[0]
            else:
                states = layer(embedded, before, model.model.rotary_emb(embedded, positions), mask, positions, None)
            state = states[:, -1:]
            steps.append(model.lm_head(state)[0, 0])
            before = torch.cat([before, state], dim=1)
            after = [*after, draft]
    return torch.stack(steps)


def load_layers(model, layers, cache_dir):
    checkpoint, places = Checkpoint(str(model), cache_dir), [(LoadConfig(), jax.devices()[0])]
    return load(lambda weights: Trunk(weights, checkpoint.config, layers), checkpoint.tensors, places, quiet)[0]


def chain(tokens, start, table, lane=0, settings=None, **fields):
    settings = settings or LaneSettings(logprobs=True, top_logprobs=20)
    return Segment.chain(
        lane, tokens, start, table, **{"sampled": len(tokens), "pages": table, "settings": settings} | fields
    )


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def finish(pieces):
    """A reply's tokens, and its timings."""
    pieces = list(pieces)
    return [token for piece in pieces for token in piece.token_ids], pieces[-1].timings


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_module(module, *arguments, **options):
    with Process(*arguments, module=module, **options) as process:
        status = process.ended()
        return subprocess.CompletedProcess(module, status, process.stdout.read(), "".join(process.log))


class Process:
    """A command of ours, and what it logs. If it is `fresh`, it imports everything itself, as a user's would."""

    def __init__(self, *arguments, module="engine.serve", environment=None, fresh=False):
        arguments, environment = [*map(str, arguments)], os.environ | (environment or {})
        self.stdout = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        if fresh:
            options = {"stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "start_new_session": True}
            command = [sys.executable, "-m", module, *arguments]
            self.popen = subprocess.Popen(command, stdout=self.stdout, env=environment, **options)
        else:
            self.popen = Forked(module, arguments, self.stdout.name, ROOT, environment)
        self.log, self._lines = [], queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()
        self.stdout.close()

    def _read(self):
        for line in self.popen.stderr:
            self.log.append(line)
            self._lines.put(line)
        self._lines.put(None)

    def says(self, pattern):
        while (line := self._lines.get(timeout=PATIENCE)) is not None:
            if found := re.search(pattern, line):
                return found
        raise AssertionError(f"it ended without saying {pattern!r}: {''.join(self.log)}")

    def url(self):
        return self.says(r"ready at (\S+)/v1")[1]

    def ended(self):
        status = self.popen.wait(3 * PATIENCE)
        self._reader.join(PATIENCE)
        return status


@contextlib.contextmanager
def served(model, cache_dir, endpoint=None, **settings):
    """The endpoint on a thread of this process, which spares a test the imports."""
    with (
        contextlib.closing(Service(Settings(model=model, cache_dir=cache_dir, **settings))) as service,
        in_background(service, EndpointSettings(**endpoint or {})) as url,
    ):
        service.wait_until_ready(PATIENCE)
        yield url


def health(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health")


def metric(url, name):
    """The sum of the series that start with this."""
    lines = httpx.get(f"{url}/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))


def own_cache_dir(cache_dir, folder):
    """A host's own, which has only the built kernels and programs in common with the tests'."""
    folder.mkdir(exist_ok=True)
    for name in BUILDS, "compiled":
        (cache_dir / name).mkdir(exist_ok=True)
        if not (folder / name).exists():
            (folder / name).symlink_to(cache_dir / name)
    return folder
