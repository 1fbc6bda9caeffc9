"""Measure what saving pages to disk costs plain decoding, with no link, where that shows most.

Two servers differ by more than that cost, so one engine saves on every other reply.
"""

import statistics
import time
import uuid

from engine import Engine, Sampling, Speculation
from engine.cli import flags
from engine.errors import SettingsError
from engine.stage.disk.disk_pages import GATHER_SECONDS


def main() -> None:
    parser = flags.Parser("bench.saving", __doc__)
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("--stages", dest="local_stages", type=flags.positive, default=2, metavar="N", help="default: 2")
    add("--tokens", type=flags.positive, default=256, metavar="N", help="of each reply (default: 256)")
    add("--pairs", type=flags.positive, default=12, metavar="N", help="of replies (default: 12)")
    given = vars(parser.parse_args())
    sampling = Sampling(max_tokens=given.pop("tokens"), temperature=0, ignore_eos=True)
    pairs = given.pop("pairs")
    with flags.command(), Engine(**given, speculation=Speculation.off()) as llm:
        if pairs < 2:
            raise SettingsError("--pairs must be at least 2")
        ratios = []
        for pair in range(pairs):
            seconds = {saves: _decode(llm, sampling, saves) for saves in (pair % 2 == 0, pair % 2 == 1)}
            ratios.append(seconds[True] / seconds[False])
        low, median, high = statistics.quantiles(ratios)
        print(f"With pages saved, decoding takes {median:.3f} of the time (quartiles {low:.3f} and {high:.3f}).")


def _decode(llm: Engine, sampling: Sampling, saves: bool) -> float:
    scheduler = llm._service._supervisor.scheduler
    assert scheduler
    disk = scheduler.kv.disk
    scheduler.kv.disk = disk if saves else None
    timings = list(llm.complete("Hello", sampling, cache_salt=uuid.uuid4().hex))[-1].timings
    time.sleep(GATHER_SECONDS + 0.1)  # The last pages must not be charged to the next reply.
    scheduler.kv.disk = disk
    assert timings
    return timings.predicted_ms
