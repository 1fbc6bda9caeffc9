"""How long a typical request should take, from the bytes and operations that its windows need."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from engine.planner.load import StageLoad
from engine.planner.sharing import Routing, touched
from engine.window import PREFILL_BUCKETS
from transport.emulator import Link

Seconds = Float[np.ndarray, "*splits windows"]  # For each of `Estimate.windows`.


class Limits(NamedTuple):
    bandwidth: float
    matrix_rate: float

    def seconds(self, size: float, products: float) -> float:
        """To read so many bytes and multiply so many pairs. The two overlap, but not fully."""
        return math.hypot(size / self.bandwidth, 2 * products / self.matrix_rate)

    def reached(self, shares: "Limits") -> "Limits":
        return Limits(self.bandwidth * shares.bandwidth, self.matrix_rate * shares.matrix_rate)


# The shares of its limits that a step reaches. A CPU's are from SmolLM2's steps, and a TPU's are assumed.
CPU_SHARES = Limits(bandwidth=0.75, matrix_rate=0.9)
TPU_SHARES = Limits(bandwidth=0.6, matrix_rate=0.35)
# A card's bandwidth and layer time are fitted to an H100. Its matrix rate is estimated from the machine code.
CARD_SHARES = Limits(bandwidth=0.9, matrix_rate=0.6)
CARD_LAYER_SECONDS = 30e-6  # A layer's launches, during which memory is mostly idle.
# The kernels use `mma`, through which a data-centre card from Hopper on gives only this share of its rate.
MMA_MATRIX_RATE = 350e12
LARGE_CARD_SHARE = 0.25
DELTA_SHARE = 0.02  # Of an accelerator's matrix rate, which the delta rule is assumed to reach.
COPY_SHARE = 0.9  # Of the bus, while experts are streamed.
# As `bench.overhead` measures: stage 0's own work for a window, and passing it over each link.
WINDOW_SECONDS = 1e-3
HOP_SECONDS = 1.5e-3
# For a layer to go to the host and back: from a card through pinned memory, and from a TPU through Python.
OFFLOAD_SECONDS = {"gpu": 2e-5, "tpu": 2e-4}
MOST_GROUPS = 16  # That requests are tried in, unless there are more stages.


class Workload(NamedTuple):
    """A typical request's tokens, and how many run at once."""

    prompt: int
    reply: int
    concurrency: int


class Work(NamedTuple):
    """A window, as far as its time goes."""

    rows: float
    requests: float
    sampled: float
    context: int  # Of each row.


class Speed(NamedTuple):
    """In seconds."""

    first_token: float  # On an idle pipeline.
    each_token: float  # Of each request, with no speculation.
    request: float  # With its wait for the others' prompts.


def device_limits(load: StageLoad) -> Limits:
    own = load.capabilities
    shares = {"gpu": CARD_SHARES, "tpu": TPU_SHARES}.get(own.platform, CPU_SHARES)
    if own.platform == "gpu" and own.matrix_rate > MMA_MATRIX_RATE:
        share = max(shares.matrix_rate * MMA_MATRIX_RATE / own.matrix_rate, LARGE_CARD_SHARE)
        shares = shares._replace(matrix_rate=share)
    gain = _integer_gain(load) if own.platform == "cpu" else 1.0
    return Limits(own.bandwidth, own.matrix_rate * gain).reached(shares)


def _attention_limits(load: StageLoad) -> Limits:
    """Whatever its weights are, a CPU attends in 16-bit integers, at a rate between those of floats and of bytes."""
    own = load.capabilities
    if own.platform != "cpu":
        return device_limits(load)
    return Limits(own.bandwidth, own.matrix_rate * math.sqrt(own.integer_gain)).reached(CPU_SHARES)


def _integer_gain(load: StageLoad) -> float:
    """How many times as fast the CPU kernels multiply by these weights as by floats."""
    coded = load.size.coded / max(load.size.weights, 1)
    return 1 / (1 - coded + coded / load.capabilities.integer_gain)


def step_seconds(load: StageLoad, work: Work, routing: Routing) -> float:
    """Only a prompt's rows are streamed, and only if that pays."""
    on_cpu = seconds_with_cpu_experts(load, work, routing)
    return min(on_cpu, streamed_seconds(load, work, routing)) if load.fetched and not work.sampled else on_cpu


def seconds_with_cpu_experts(load: StageLoad, work: Work, routing: Routing) -> float:
    if not load.in_ram:
        return _on_device(load, work, routing, of_experts=1)
    own = load.capabilities
    size = load.size
    in_ram = load.in_ram / size.experts
    cpu = Limits(own.ram_bandwidth, own.ram_matrix_rate * _integer_gain(load)).reached(CPU_SHARES)
    on_cpu = cpu.seconds(touched(routing, work.rows, work.requests) * size.experts, work.rows * size.routed)
    hand_overs = load.cpu_experts * OFFLOAD_SECONDS.get(own.platform, 0.0)
    return _on_device(load, work, routing, of_experts=1 - in_ram) + in_ram * on_cpu + hand_overs


def streamed_seconds(load: StageLoad, work: Work, routing: Routing) -> float:
    """Every expert in RAM is copied, while the layers that have them compute."""
    computing = _on_device(load, work, routing, of_experts=1)
    meanwhile = computing * load.in_ram / load.size.experts
    copying = load.in_ram / (COPY_SHARE * load.capabilities.copy_bandwidth)
    return computing + max(copying - meanwhile, 0.0)


def _on_device(load: StageLoad, work: Work, routing: Routing, of_experts: float) -> float:
    """With that share of the experts. A stage's kernels run one after another, and each has its own limit."""
    device = device_limits(load)
    size = load.size
    dense_weights = size.weights - size.routed - load.output.weights
    seconds = load.layers * CARD_LAYER_SECONDS if load.capabilities.platform == "gpu" else 0.0
    seconds += device.seconds(size.dense - load.output.dense, work.rows * dense_weights)
    attended = work.requests * load.attention.bytes_read(work.rows / work.requests, work.context, load.slot)
    seconds += _attention_limits(load).seconds(attended, load.attention.products(work.rows, work.context))
    if load.state:  # Each request's is read and written. Its arithmetic is in floats, on no matrix unit.
        floats = Limits(load.capabilities.bandwidth, load.capabilities.matrix_rate).reached(CPU_SHARES)
        if load.capabilities.platform != "cpu":
            floats = device._replace(matrix_rate=DELTA_SHARE * device.matrix_rate)
        seconds += floats.seconds(2 * work.requests * load.state, work.rows * load.delta_products)
    if work.sampled:
        seconds += device.seconds(load.output.dense, work.sampled * load.output.weights)
    if size.experts:
        read = touched(routing, work.rows, work.requests) * size.experts
        seconds += of_experts * device.seconds(read, work.rows * size.routed)
    return seconds


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For one pipeline, however its layers are split.

    A trip takes the stages' total. Windows that follow each other go at the pace of the slowest machine or link.
    """

    routing: Routing
    workload: Workload
    links: Sequence[Link]  # From each stage to the next, and from the last back to stage 0.
    stages_on_cores: Sequence[int]  # For each stage, how many take turns at its cores.
    row_bytes: int  # On a link.
    rows: int  # The most in a window,
    decode_rows: int  # and the most that one may sample.
    streams: bool = False  # Then a prompt fills its windows even while other requests decode.

    @functools.cached_property
    def windows(self) -> list[Work]:
        """A chunk of the prompt, and then a window of plain decoding for each of `groups`."""
        prompt = self.workload.prompt
        chunk = Work(rows=prompt / self._chunks, requests=1, sampled=0, context=prompt // 2)
        return [chunk, *(self.decoding(groups) for groups in self.groups)]

    @functools.cached_property
    def groups(self) -> list[int]:
        """The numbers of windows among which the scheduler may divide the requests."""
        requests = self.workload.concurrency
        counts = {1 << power for power in range(MOST_GROUPS.bit_length())} | {len(self.stages_on_cores)}
        fewest = math.ceil(requests / self.decode_rows)
        return sorted({min(max(count, fewest), requests) for count in counts})

    def decoding(self, groups: int, drafts: int = 0) -> Work:
        requests = self.workload.concurrency / groups
        rows = requests * (1 + drafts)
        return Work(rows, requests, sampled=rows, context=self.workload.prompt + self.workload.reply // 2)

    def steps(self, load: StageLoad) -> list[float]:
        return [step_seconds(load, work, self.routing) for work in self.windows]

    def speed(self, loads: Sequence[StageLoad]) -> Speed:
        return self.speed_of([self.steps(load) for load in loads])

    def speed_of(self, steps: Sequence[Sequence[float]]) -> Speed:
        """From each stage's seconds for each of `windows`."""
        total = np.sum(steps, axis=0)
        slowest = np.max(np.transpose(steps) * self.stages_on_cores, axis=1)
        return Speed(
            first_token=float(self._prompts(total, slowest, count=1)),
            each_token=float(self._each_token(total, slowest)),
            request=float(self.request_seconds(total, slowest)),
        )

    def request_seconds(self, total: Seconds, slowest: Seconds) -> Float[np.ndarray, "*splits"]:
        """`slowest` is the greatest of the stages' seconds, each times its `stages_on_cores`."""
        prompts = self._prompts(total, slowest, count=self.workload.concurrency)
        return prompts + self.workload.reply * self._each_token(total, slowest)

    def cycle(self, work: Work, groups: int, total: np.ndarray, slowest: np.ndarray) -> np.ndarray:
        """From one of a request's windows to its next."""
        cycle: np.ndarray = np.maximum(self._trip(work, total), groups * self._pace(work, total, slowest))
        return cycle

    @property
    def _chunks(self) -> int:
        rows = self.rows if self.workload.concurrency == 1 or self.streams else min(self.rows, PREFILL_BUCKETS[0])
        return math.ceil(self.workload.prompt / rows)

    def _prompts(self, total: Seconds, slowest: Seconds, count: int) -> np.ndarray:
        chunk = self.windows[0]
        pace = self._pace(chunk, total[..., 0], slowest[..., 0])
        return self._trip(chunk, total[..., 0]) + (count * self._chunks - 1) * pace

    def _each_token(self, total: Seconds, slowest: Seconds) -> np.ndarray:
        cycles = [
            self.cycle(self.windows[window], groups, total[..., window], slowest[..., window])
            for window, groups in enumerate(self.groups, 1)
        ]
        shortest: np.ndarray = np.min(cycles, axis=0)
        return shortest

    def _trip(self, work: Work, total: np.ndarray) -> np.ndarray:
        delay = sum(link.rtt_ms / 2000 + HOP_SECONDS for link in self.links)
        return total + WINDOW_SECONDS + delay + sum(self._sending(work))

    def _pace(self, work: Work, total: np.ndarray, slowest: np.ndarray) -> np.ndarray:
        pace: np.ndarray = np.maximum(np.minimum(slowest, total), max(self._sending(work), default=0.0))
        return pace

    def _sending(self, work: Work) -> list[float]:
        """The last link carries only tokens."""
        return [8 * work.rows * self.row_bytes / (1e6 * link.mbps) for link in self.links[:-1] if link.mbps]
