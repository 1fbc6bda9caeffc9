"""The flags that the commands share, and how a command reports a failure: in one line."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

from engine.config.settings import DEFAULT_MODEL, DeviceKind, Flags, Settings
from engine.config.speculation import DEFAULTS, Speculation, Strategy
from engine.errors import RequestError, SettingsError, StageError
from models.errors import ModelError

Item = TypeVar("Item")
Group = TypeVar("Group", bound=Flags)


class Parser(argparse.ArgumentParser):
    """A flag that is not given is absent from the result, so that defaults live in one place."""

    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(
            f"python -m {module}", None, description, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def list_of(kind: Callable[[str], Item]) -> Callable[[str], tuple[Item, ...]]:
    def parse(text: str) -> tuple[Item, ...]:
        return tuple(kind(item.strip()) for item in text.split(","))

    parse.__name__ = f"comma-separated {kind.__name__}"
    return parse


def path(text: str) -> Path:
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def layers_or_auto(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of layers nor auto")
    return text if text == "auto" else int(text)


def add_model_flags(parser: Parser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help=f"a Hugging Face id (ID:Q4_K_M for GGUF), a folder, a GGUF file or a layer package "
        f"(default: {DEFAULT_MODEL})",
    )
    add("--revision", help="a branch, tag or commit of the Hugging Face model")
    add(
        "--cache-dir",
        metavar="DIR",
        help="for kernels, compiled steps and partial downloads (default: ~/.cache/farstage)",
    )


def add_host_flags(parser: Parser) -> None:
    add_model_flags(parser)
    add = parser.add_argument_group("this host").add_argument
    add(
        "--device",
        choices=get_args(DeviceKind),
        help="default: auto, an accelerator if JAX finds one; cuda-emulator runs a card's kernels on the CPU, slowly",
    )
    add("--memory-gib", type=float, metavar="GIB", help="the most to use, over all its devices (default: all)")
    add(
        "--cpu-experts",
        type=layers_or_auto,
        metavar="N|auto",
        help="keep the experts of N layers in RAM, on the CPU kernels (default: auto, as few as will fit)",
    )
    add(
        "--kv-disk-gib",
        type=float,
        metavar="GIB",
        help="the most KV to keep in --cache-dir; 0 for none (default: a quarter of the free disk, up to 100)",
    )
    add("--threads", type=int, metavar="N", help="for the CPU kernels (default: one for each core)")


def add_pipeline_flags(parser: Parser) -> None:
    add = parser.add_argument_group("stages").add_argument
    add("--peers", type=list_of(str), metavar="HOST:PORT,…", help="the workers, in pipeline order")
    add("--spares", type=list_of(str), metavar="HOST:PORT,…", help="workers that may replace a lost one")
    add("--local-stages", type=int, metavar="N", help="run N stages as processes on this machine")
    add("--link-rtt-ms", type=float, metavar="MS", help="emulate this round trip between local stages")
    add("--link-jitter-ms", type=float, metavar="MS", help="vary each crossing of that link by up to this much")
    add("--link-mbps", type=float, metavar="MBPS", help="limit that link's bandwidth")
    add("--link-row-width", type=int, metavar="N", help="to measure a link: pad rows to N values, as a wider model's")
    add("--split", type=list_of(int), metavar="N,…", help="layers per stage (default: the fastest that fits)")
    add("--typical-context", type=int, metavar="TOKENS", help="the prompt that the split is for (default: 8192)")
    add("--typical-reply", type=int, metavar="TOKENS", help="the reply that it is for (default: 512)")
    add("--typical-concurrency", type=int, metavar="N", help="the requests at once that it is for (default: 1)")
    add("--tensor-parallel", type=int, metavar="N", help="devices for each stage (default: all that it has)")
    add(
        "--stage-timeout",
        type=float,
        metavar="SECONDS",
        help="requests wait this long for a lost stage (default: 120)",
    )
    add_number_flags(parser)


def add_quantize_flag(add: Callable[..., object]) -> None:
    add("--quantize", choices=["none", "int8", "int4"], help="round the weights to this many bits (default: none)")


def add_number_flags(parser: Parser) -> None:
    add = parser.add_argument_group("numbers and capacity").add_argument
    add(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        help="of KV and arithmetic (default: auto, which never rounds weights)",
    )
    add_quantize_flag(add)
    add("--kv-dtype", choices=["auto", "int8"], help="int8 halves the cache (default: auto, which follows --dtype)")
    add(
        "--wire-dtype",
        choices=["lossless", "bfloat16", "int8", "compact"],
        help="of activations on links; compact rounds them to about 5 bits (default: lossless)",
    )
    add(
        "--residual-dtype",
        choices=["auto", "float32", "bfloat16", "int8"],
        help="round activations after every layer, so that links carry this type without loss "
        "(default: auto, which follows --dtype)",
    )
    add("--max-context", type=int, metavar="TOKENS", help="default: the model's, if the KV pool holds that")
    add("--max-batch", type=int, metavar="N", help="requests decoding at once")
    add(
        "--kv-cache-gib",
        type=float,
        metavar="GIB",
        help="each stage's KV pool (default: an eighth of a CPU's memory, or all that an accelerator has left)",
    )


def add_job_flags(parser: Parser) -> None:
    add = parser.add_argument_group("a jax.distributed job: the same command on each host").add_argument
    add("--distributed", action="store_true", help="find the job from Slurm or the TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="an address of host 0")
    add("--num-hosts", type=int, metavar="N")
    add("--host-id", type=int, metavar="I", help="from 0; host 0 serves HTTP")
    add("--hosts-per-stage", type=int, metavar="K", help="default: 1, or a whole TPU slice")


def add_speculation_flags(parser: Parser) -> None:
    add = parser.add_argument_group("speculation").add_argument

    def knob(flag: str, name: str, text: str) -> None:
        add(flag, dest=name, type=int, metavar="N", help=f"{text} (default: {DEFAULTS[name]})")

    add("--speculation", dest="strategy", choices=get_args(Strategy), help="default: auto, the best of what is loaded")
    knob("--speculative-window", "window", "the most draft tokens in a window")
    add("--fixed-window", action="store_true", help="send the likeliest chain, whatever it costs")
    knob("--max-in-flight", "max_in_flight", "the most windows in flight for one request")
    knob("--ngram-size", "ngram_size", "the longest suffix matched")
    knob("--ngram-min-match", "ngram_min_match", "the shortest match that may draft")
    add("--draft-model", metavar="MODEL", help="a small model with the same tokenizer, run on stage 0")
    add_head_flags(add)


def add_head_flags(add: Callable[..., Any]) -> None:
    add(
        "--draft-head",
        metavar="HEAD",
        help="an MTP, EAGLE-3 or DFlash head: a folder, a Hugging Face id or a GGUF file; on every host",
    )
    add(
        "--draft-boundaries",
        type=list_of(int),
        metavar="N,…",
        help="the layers, from 0, whose inputs an EAGLE-3 or DFlash head reads (default: as its config says)",
    )


def read(kind: type[Group], given: dict[str, Any]) -> Group:
    return kind.parse(**{name: given[name] for name in kind.model_fields if name in given})


def read_settings(given: dict[str, Any]) -> Settings:
    speculation = {name: given[name] for name in Speculation.model_fields if name in given}
    return read(Settings, given | {"speculation": speculation})


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Sets up the log, and turns what a user can cause into one line and an exit status."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    for package in "engine", "models", "transport", "bench", "__main__":
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    except (SettingsError, ModelError, StageError, RequestError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {place}{error.strerror or error}")
    except KeyboardInterrupt:
        sys.exit(130)
