"""A whole model with random weights, served through HTTP on loopback."""

import contextlib
import json
import logging
import random
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import tokenizers

from bench.card.scale import FLASH, Scale
from bench.card.weights import build_random
from bench.fixtures.synthetic import RandomStore
from engine.api.server import in_background
from engine.cli.client import Connection, Json
from engine.config.settings import EndpointSettings, Settings
from engine.core.service import Service
from engine.errors import SettingsError
from engine.planner.load import RESERVE
from engine.planner.sizes import Sizes
from engine.stage.hardware.machine import Machine
from engine.stage.host import Host
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.store import Store
from models.checkpoint.weights import Weights
from models.families import parse_config
from models.kernels.select import layouts_for

FORMAT = "Q4_K"
HEAD_FORMAT = "Q6_K"  # As in llama.cpp's four-bit files.
CROWD = 8
MEMORY_SHARE = 0.8  # For layers, of what a plan may use. The rest is for the head, the embeddings and KV.


class RandomHost(Host):
    def load_modules(
        self,
        build: Callable[[Weights], Any],
        store: Store,
        places: Sequence[tuple[LoadConfig, Any]],
        progress: Progress,
    ) -> list[Any]:
        modules = []
        for config, device in places:
            with jax.default_device(device):
                modules.append(build_random(build, store, config))
        return modules


class _StoreWithHead(RandomStore):
    def has(self, name: str) -> bool:
        return name.endswith(".eh_proj.weight")


class _Warnings(logging.Handler):
    """Such as that a stage goes on without its graph."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append(record.getMessage())


@contextlib.contextmanager
def served(
    machine: Machine, scale: Scale, layers: int | None = None, head: bool = False, **changes: Any
) -> Iterator["Server"]:
    """GLM-4.7-Flash, with as many of its layers as fit or are asked for. `changes` are to its settings."""
    fields = scale.models[FLASH]
    own = machine.settings
    store = (_StoreWithHead if head else RandomStore)(FORMAT, HEAD_FORMAT)
    layers = min(layers or fields["num_hidden_layers"], _layers_that_fit(fields, store, machine.memory))
    warnings = _Warnings()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        _write_checkpoint(Path(folder), {**fields, "num_hidden_layers": layers, "num_nextn_predict_layers": int(head)})
        capacity = {"max_context": scale.long_context + 2 * scale.reply_tokens, "max_batch": CROWD}
        settings = Settings.parse(**own.model_dump() | capacity | {"model": folder, "tensor_parallel": 1} | changes)
        checkpoint = Checkpoint(folder, own.cache_dir)
        checkpoint.tensors = checkpoint.expected = store
        logging.getLogger().addHandler(warnings)
        undo.callback(logging.getLogger().removeHandler, warnings)

        start = time.perf_counter()
        service = undo.enter_context(contextlib.closing(Service(settings, RandomHost(settings, None, checkpoint))))
        service.wait_until_ready(settings.stage_timeout)
        facts = {"format": FORMAT, "layers": layers, "devices": settings.tensor_parallel, "warnings": warnings.said}
        facts["start_seconds"] = time.perf_counter() - start
        url = undo.enter_context(in_background(service, EndpointSettings()))
        connection = undo.enter_context(contextlib.closing(Connection(url)))
        yield Server(connection, fields["vocab_size"], scale, "mtp-ngram" if head else "ngram", facts)


def _layers_that_fit(fields: Mapping[str, Any], store: RandomStore, memory: int) -> int:
    config = parse_config(dict(fields), "the benchmark's model")
    sizes = Sizes(config, store, LoadConfig(layouts_for("gpu", "bfloat16")))
    room = MEMORY_SHARE * (memory - RESERVE["gpu"])
    return min(config.num_hidden_layers, int(room / sizes.layer(config.num_hidden_layers - 1).held))


def _write_checkpoint(folder: Path, fields: Mapping[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(fields))
    words = {f"▁w{token}": token for token in range(fields["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="▁w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))


class Server:
    def __init__(self, connection: Connection, vocabulary: int, scale: Scale, strategy: str, facts: Json) -> None:
        self._connection = connection
        self._vocabulary = vocabulary
        self._scale = scale
        self._strategy = strategy
        self._facts = facts

    def check(self) -> Json:
        """Random weights seldom repeat themselves, so the right drafts come from a prediction of the plain reply."""
        prompt = self._prompt(self._scale.short_context, seed=0)
        plain = self._complete(prompt)["choices"][0]
        prediction = {"type": "content", "content": plain["text"]}
        speculation = {"strategy": self._strategy, "fixed_window": True}
        guessed = self._complete(prompt, speculation=speculation, prediction=prediction)
        return self._facts | {
            "drafts_accepted": guessed["timings"]["draft_n_accepted"],
            "speculative_equals_plain": guessed["choices"][0]["token_ids"] == plain["token_ids"],
        }

    def measure(self, plans_run: Callable[[], int]) -> Json:
        scale = self._scale
        checked = self.check()
        prompts = [self._prompt(scale.short_context, seed) for seed in range(CROWD)]
        before = plans_run()
        alone = [self._complete(prompt)["timings"] for prompt in prompts[: scale.repeats]]
        recorded = (plans_run() - before) / sum(timings["predicted_n"] for timings in alone)
        far = self._complete(self._prompt(scale.long_context, seed=0))["timings"]
        with ThreadPoolExecutor(CROWD) as threads:
            crowd = list(threads.map(self._complete, prompts))
        return checked | {
            "tokens_per_second": statistics.median(timings["predicted_per_second"] for timings in alone),
            "calls_recorded_per_token": recorded,
            "long_prompt_tokens": far["prompt_n"],
            "long_prompt_tokens_per_second": 1000 * far["prompt_n"] / far["prompt_ms"],
            "tokens_per_second_after_it": far["predicted_per_second"],
            "crowd": CROWD,
            "crowd_tokens_per_second": sum(reply["timings"]["predicted_per_second"] for reply in crowd),
        }

    def _prompt(self, tokens: int, seed: int) -> list[int]:
        return random.Random(seed).choices(range(self._vocabulary), k=tokens)

    def _complete(self, prompt: Sequence[int], **changes: Any) -> Json:
        body = {
            "model": self._connection.model,
            "prompt": prompt,
            "max_tokens": self._scale.reply_tokens,
            "temperature": 0.8,
            "top_p": 0.95,
            "seed": 0,
            "speculation": "off",
            "cache_salt": uuid.uuid4().hex,
            "return_token_ids": True,
        }
        response = self._connection.http.post(
            f"{self._connection.url}/v1/completions", json=body | changes, timeout=None
        )
        if response.is_error:
            raise SettingsError(f"the server answered: {response.text[:300]}")
        return dict(response.json())
