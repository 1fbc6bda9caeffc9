"""Replay recorded conversations through the real scheduler, against modelled hosts and links."""

from pathlib import Path
from typing import get_args

from bench.fixtures.released import RELEASED
from bench.serving.matrix import SMALL_MODEL
from engine.cli import flags
from engine.config.speculation import Strategy


def main() -> None:
    parser = flags.Parser("bench.simulate", __doc__)
    add = parser.add_argument_group("text").add_argument
    numbers = flags.list_of(float)
    counts = flags.list_of(int)
    add("--corpus", type=Path, metavar="FILE", help='conversations with their answers, as "messages" records')
    add("--turns", type=int, default=40, metavar="N", help="the most answers to replay, evenly spaced (default: 40)")
    add("--context", type=int, default=16384, metavar="TOKENS", help="keep this much of each prompt (default: 16384)")
    add("--tokenizer", metavar="MODEL", help=f"default: that of --like, or {SMALL_MODEL}")
    add("--cache-dir", metavar="DIR")
    add = parser.add_argument_group("hosts").add_argument
    add("--like", type=Path, metavar="FILE", help="a driver-result.json: its hosts and, with no --corpus, its replies")
    add("--model", dest="shape", choices=list(RELEASED), default="minimax-m2.7", help="default: minimax-m2.7")
    add("--format", default="Q4_K", help="of the weights: BF16, FP8, or a GGUF type (default: Q4_K)")
    add("--stages", type=counts, metavar="N,…", help="default: those of --like, or 2")
    add("--bandwidth-gbs", type=float, default=1800.0, metavar="GBS", help="that a stage reaches (default: 1800)")
    add("--tflops", type=float, default=280.0, metavar="N", help="that a stage reaches (default: 280)")
    add("--ram-gbs", type=float, metavar="GBS", help="keep the experts in RAM, which a stage reads at this rate")
    add("--cpu-tflops", type=float, metavar="N", help="that a stage reaches on those experts (default: 1)")
    heads = "mtp", "eagle3", "dflash", "dflash2", "dspark"
    add("--head", choices=heads, help="whose cost and acceptance the stand-in has (default: mtp)")
    add("--text", choices=["code", "prose"], help="whose published acceptance dflash2 or dspark has (default: prose)")
    add("--skill", type=float, help="how often a model's first guess is right (default: 0.65, or as --head has it)")
    add = parser.add_argument_group("links and load").add_argument
    add("--rtt-ms", type=numbers, metavar="MS,…", help="default: those of --like, or 1,25,100,200")
    add("--jitter-ms", type=float, default=0.0, metavar="MS")
    add("--link-mbps", dest="mbps", type=float, metavar="MBPS")
    add("--concurrency", type=counts, default=(1,), metavar="N,…", help="default: 1")
    add = parser.add_argument_group("what to compare with plain decoding").add_argument
    add("--speculation", choices=get_args(Strategy)[2:], default="ngram", help="default: ngram")
    add("--fixed", type=counts, default=(), metavar="N,…", help="also these fixed windows, with 1 and 4 in flight")
    add("--three-trip", action="store_true", help="also a fixed window of 12 whose reject costs two more trips")
    given = vars(parser.parse_args())
    with flags.command():
        from bench.simulator.table import table

        for line in table(given):
            print(line, flush=True)


if __name__ == "__main__":
    main()
