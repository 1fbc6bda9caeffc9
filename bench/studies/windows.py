"""Where a real dense model's time goes on this CPU: its compiled step by rows, and all else that a window costs."""

import contextlib
import statistics
import time
from typing import TYPE_CHECKING

from bench.serving.client import Client
from bench.serving.server import Server
from bench.serving.workloads import WORKLOADS
from engine.cli import flags
from engine.config.settings import HostSettings
from engine.window import LaneSettings, Segment, Window

if TYPE_CHECKING:
    from engine.stage.model_runner import ModelRunner

WIDTHS = (1, 2, 4, 8, 16, 64)
CONTEXT = 64


def main() -> None:
    parser = flags.Parser("bench.windows", __doc__)
    flags.add_model_flags(parser)
    parser.add_argument("--repeats", type=flags.positive, default=15, metavar="N", help="default: 15")
    given = vars(parser.parse_args())
    with flags.command():
        settings = flags.read(HostSettings, given | {"device": "cpu"})
        _steps(settings, given["repeats"])
        for stages in 1, 2:
            _between_steps(settings, stages)


def _steps(settings: HostSettings, repeats: int) -> None:
    from engine.stage.assignment import Assignment
    from engine.stage.hardware import speed
    from engine.stage.host import Host
    from models.checkpoint.weights import bytes_of
    from models.quant.matrix import RowMajor, matrices_in

    host = Host(settings, None)
    machine = host.machine
    config = host.checkpoint.config
    assignment = Assignment(range(config.num_hidden_layers), dtype="bfloat16", pages=64, lanes=1, max_context=1024)
    stage = host.load(assignment, lambda *_: None)
    rate = speed.matrix_rate(machine.local[0], machine.library)
    times: dict[int, list[float]] = {rows: [] for rows in WIDTHS}
    bandwidths = []
    around = []
    for _ in range(repeats):
        bandwidths.append(speed.ram_bandwidth(machine.library, 1 << 29))
        for rows in WIDTHS:
            times[rows].append(stage.time_step(_window(rows), None))
        around.append(_around_step(stage))
    bandwidth = statistics.median(bandwidths)
    read = [matrix for matrix in matrices_in(stage.model) if matrix.layout != RowMajor()]
    size = bytes_of(read)
    weights = sum(len(m.planes["codes"]) * m.inputs * m.outputs for m in read)
    print(f"a step reads {size / 1e6:.0f} MB; {bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s")
    print("\n| rows | ms | over one row | of bandwidth | of bfloat16 matrix rate |\n|---|---|---|---|---|")
    for rows, own in times.items():
        over = statistics.median(ours / one for ours, one in zip(own, times[1], strict=True))
        share = statistics.median(size / seconds / limit for seconds, limit in zip(own, bandwidths, strict=True))
        seconds = statistics.median(own)
        print(
            f"| {rows} | {1e3 * seconds:.1f} | {over:.2f} | {share:.0%} | {2 * rows * weights / seconds / rate:.0%} |"
        )
    print(f"\nin a stage, around the step: {1e3 * statistics.median(around):.2f} ms a window")


def _window(rows: int) -> Window:
    table = range(16)
    settings = LaneSettings(temperature=0.8, top_k=40, top_p=0.95)
    return Window(
        0, [Segment.chain(0, range(300, 300 + rows), CONTEXT, table, sampled=rows, pages=table, settings=settings)]
    )


def _around_step(stage: "ModelRunner") -> float:
    """Checking and packing a row, and reading its answer, with the caches as cold as a step leaves them."""
    window = Window(0, [Segment.chain(0, [300], CONTEXT, range(16), sampled=1)])
    start = time.perf_counter()
    stage.run(window, None)
    return time.perf_counter() - start - stage.step_seconds


def _between_steps(settings: HostSettings, stages: int) -> None:
    arguments = [f"--model={settings.model}", f"--cache-dir={settings.cache_dir}", f"--local-stages={stages}"]
    if settings.revision:
        arguments.append(f"--revision={settings.revision}")
    with Server([*arguments, "--speculation=off"]) as server, contextlib.closing(Client(server.url)) as client:
        fields = {"temperature": 0, "ignore_eos": True, "cache_salt": "same"}
        gaps = []
        for _ in range(4):  # The first has the prefill.
            before = client.counters()
            start = time.perf_counter()
            client.measure(WORKLOADS["prose"][0], fields | {"max_tokens": 96})
            seconds = time.perf_counter() - start
            after = client.counters()
            computed = sum(after[name] - before.get(name, 0) for name in after if "stage_seconds" in name)
            gaps.append((seconds - computed) / (after["farstage_windows_total"] - before["farstage_windows_total"]))
    print(
        f"between the steps of {stages} stages, streaming: {1e3 * statistics.median(gaps[1:]) / stages:.2f} ms a stage"
    )
