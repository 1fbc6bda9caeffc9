"""Models of hosts for the simulator: from a real run's own measurements, or from a released model's dimensions."""

import re
from collections.abc import Mapping

import numpy as np

from bench.fixtures.synthetic import config_of
from bench.simulator.scripts import Calibrated
from bench.simulator.simulator import Hosts, Seconds
from engine.activations import is_worth_compressing, sum_dtype_of, typical_row_bytes
from engine.errors import SettingsError
from engine.planner.attention import AttentionCost, selectivity_of
from engine.planner.estimate import DELTA_SHARE, Limits
from engine.planner.load import DELTA_PASSES
from engine.planner.sharing import touched
from engine.planner.sizes import Sizes
from engine.stage.packed_window import ROW_COLUMNS
from engine.window import ACCELERATOR_DECODE_ROWS, CPU_WINDOW_ROWS, HeadCosts, Window
from models.cache import KvShape
from models.checkpoint.assumed import Assumed
from models.checkpoint.load_config import LoadConfig
from models.kernels.select import layouts_for
from models.quant.formats import FORMATS
from models.sharding import Shard
from transport.emulator import Link

# A chain of three gives 2.3, 2.5 and 2.6 tokens a trip. The authors of the published EAGLE-3 and DFlash heads report
# 2.9 with a tree of six, and 2.5 to 3.0 with that chain.
STAND_INS = {
    "mtp": Calibrated(acceptance_rate=0.65),
    "eagle3": Calibrated(acceptance_rate=0.7),
    "dflash": Calibrated(acceptance_rate=0.75, decay=0.9, max_depth=7),
}
# The published tokens a verification, for a chain of seven. DFlash 2's are the least of GLM-5.4's on code and maths,
# and GLM-5.3-Flash's on mixed text. DSpark's are Qwen3-4B's on HumanEval and on MT-Bench.
PUBLISHED_CHAINS = {"dflash2": {"code": 5.5, "prose": 3.7}, "dspark": {"code": 5.4, "prose": 3.6}}
CHAIN_DRAFTS = 7
DRAFT_VOCABULARY = 32000
SIMULATED_STATES = 128
MARKOV_RANK = 256
LEVEL_SECONDS = 100e-6  # Assumed, for the small kernels that score, sample and choose a level of a block's tree.


def stand_in_for(head: str, text: str) -> Calibrated:
    """Only the newer heads have a figure for each kind of `text`."""
    if head in PUBLISHED_CHAINS:
        return Calibrated.with_chain(PUBLISHED_CHAINS[head][text], CHAIN_DRAFTS)
    return STAND_INS[head]


def _typical_scheduler(window: Window) -> float:
    """About what `bench.scheduler` measures."""
    return 80e-6 + 8e-6 * sum(segment.sampled for segment in window.segments)


def row_bytes(hidden: int, link: Link, dtype: str = "bfloat16", running_sum: bool = False, streams: int = 1) -> int:
    """`dtype` is the link's."""
    compressed = is_worth_compressing([link])
    sum_dtype = sum_dtype_of("bfloat16", has_head=True, link_dtype=dtype)
    residual = typical_row_bytes(streams * hidden, dtype, compressed)
    return 4 * ROW_COLUMNS + residual + running_sum * typical_row_bytes(hidden, sum_dtype, compressed)


def measured(metrics: Mapping[str, float], stages: int, link: Link, hidden: int, rtt_ms: float, hops: int) -> Hosts:
    """Local stages that cost what a server's cost model had measured, with so many `hops` of half `rtt_ms`."""

    def cost(model: str, share: float) -> Seconds:
        pattern = rf'farstage_window_seconds{{model="{model}",rows="(\d+)"}}'
        points = sorted(
            (int(found[1]), value) for name, value in metrics.items() if (found := re.fullmatch(pattern, name))
        )
        if not points and model == "target":
            raise SettingsError("that result has no measured costs; run bench.run again with a --model")
        widths, seconds = np.array(points or [(1, 0.0)]).T
        table = np.interp(range(CPU_WINDOW_ROWS + 1), widths, seconds).tolist()
        attention = (
            metrics["farstage_position_seconds"]
            * table[1]
            / metrics['farstage_window_seconds{model="target",rows="1"}']
        )
        return lambda window: float(share * (table[window.rows] + attention * window.context))

    stage = cost("target", 1 / stages)
    handling = max(metrics["farstage_link_seconds"] / hops - rtt_ms / 2000, 0)
    # A result from release 0.2.0 counts the scheduler's time as the link's.
    per_window = metrics.get("farstage_host_seconds", 0.0)
    per_row = metrics.get("farstage_host_row_seconds", 0.0)
    return Hosts(
        [stage] * stages,
        link,
        row_bytes=row_bytes(hidden, link),
        shared=True,
        handling=handling,
        drafter=cost("draft", 1),
        scheduler=lambda window: per_window + per_row * window.rows,
    )


class Released:
    """A window takes the longer of reading its bytes and doing its arithmetic. Rows share experts as Granite's do."""

    def __init__(self, model: str, form: str) -> None:
        self._config = config = config_of(model)
        sizes = Sizes(config, Assumed(FORMATS[form]), LoadConfig(layouts_for("cpu", "bfloat16")))
        self.hidden = config.residual_size
        self._layer = sizes.layers[-1]
        self._whole = sum(sizes.layers, sizes.ends(True, True))
        self._head = sizes.ends(False, True)
        layers = range(config.num_hidden_layers)
        kept = [(spec.line, len(spec.layers)) for spec in config.caches(layers, Shard())]
        self._slot = sum(count * line.slot_bytes("bfloat16") for line, count in kept if isinstance(line, KvShape))
        recurrent = sum(map(config.is_recurrent, layers))
        shape = config.delta_shape(Shard())
        self._state_values = recurrent * shape.heads * shape.state_size if shape else 0
        self._attention = AttentionCost.of(config, Shard(), layers, config.kv_shape(Shard()).slot_bytes("bfloat16"))

    def bytes_read(self, window: Window) -> float:
        requests = [segment.positions for segment in window.segments if segment.positions]
        kv = sum(self._attention.bytes_read(len(positions), positions[0], self._slot) for positions in requests)
        return self._whole.dense + self._expert_bytes(window) + kv + 2 * 4 * len(requests) * self._state_values

    def _expert_bytes(self, window: Window) -> float:
        segments = [segment for segment in window.segments if segment.positions]
        if not segments:
            return 0.0
        positions = sum(len(set(segment.positions)) for segment in segments)
        return self._whole.experts * touched(self._config.routing, window.rows, len(segments), positions)

    def hosts(
        self,
        stages: int,
        link: Link,
        bandwidth: float,
        rate: float,
        head: str = "mtp",
        ram: Limits | None = None,
        text: str = "prose",
    ) -> Hosts:
        """With `ram`, every layer's experts are on a CPU with those limits, for which the card waits."""
        config = self._config

        def seconds(window: Window) -> float:
            in_ram = self._expert_bytes(window) if ram else 0.0
            on_cpu = window.rows * self._whole.routed if ram else 0
            attending = self._attention.products(window.rows, window.context / max(window.rows, 1))
            operations = 2 * (window.rows * self._whole.weights + attending - on_cpu)
            on_card = max((self.bytes_read(window) - in_ram) / bandwidth, operations / rate) if window.rows else 0.0
            on_card += 2 * DELTA_PASSES * window.entries * self._state_values / (DELTA_SHARE * rate)
            return (on_card + (ram.seconds(in_ram, on_cpu) if ram else 0.0)) / stages

        return Hosts(
            [seconds] * stages,
            link,
            row_bytes(config.hidden_size, link, running_sum=head != "mtp", streams=config.streams),
            head=self._head_costs(head, bandwidth, rate),
            stand_in=stand_in_for(head, text),
            scheduler=_typical_scheduler,
            decode_rows=ACCELERATOR_DECODE_ROWS,
            selectivity=selectivity_of(config),
            states=SIMULATED_STATES if self._state_values else 0,
        )

    def _head_costs(self, kind: str, bandwidth: float, rate: float) -> HeadCosts:
        """In bfloat16: EAGLE-3 in the proportions of Flash's published head, and DFlash of NVIDIA's for MiniMax.

        DFlash 2 is as large as GLM-5.3's, 4.6 GiB at a width of 6,144. DSpark is MiniMax-M3.1's, with layers in FP8.
        """
        hidden = self._config.hidden_size
        if kind == "eagle3":
            weights = 16 * hidden**2 + DRAFT_VOCABULARY * hidden
            return HeadCosts(level=2 * weights / bandwidth, node=2 * weights / rate)
        if kind == "dflash":
            return HeadCosts(start=(2 * 5 * 27 * hidden**2 + self._head.dense) / bandwidth)
        if kind == "dflash2":
            return HeadCosts(start=(130 * hidden**2 + self._head.dense) / bandwidth, level=LEVEL_SECONDS)
        if kind == "dspark":
            biases = MARKOV_RANK * self._config.vocab_size
            start = (56 * hidden**2 + self._head.dense) / bandwidth
            return HeadCosts(start=start, level=LEVEL_SECONDS + 2 * biases / bandwidth, node=2 * biases / rate)
        chosen_experts = touched(self._config.routing, 1) * self._layer.experts
        return HeadCosts(level=(self._layer.dense + self._head.dense) / bandwidth, node=chosen_experts / bandwidth)
