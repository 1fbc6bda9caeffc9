"""Train a draft head for a model from its own replies, or tune its MTP head. Run it again to resume."""

import logging
import math
import signal
import threading
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from engine.chat.prompts.corpus import read_corpus
from engine.cli import flags
from engine.config.settings import claim_platform
from engine.errors import SettingsError
from engine.training.folder import LOCK, has_run, open_run_folder
from engine.training.prompts import built_in

log = logging.getLogger(__name__)


def main() -> None:
    parser = flags.Parser("engine.train_mtp", __doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where the head goes, for --draft-head")
    add("--kind", choices=["mtp", "eagle3"], default="mtp", help="eagle3 reads states from three depths (default: mtp)")
    add(
        "--draft-boundaries",
        dest="boundaries",
        type=flags.list_of(int),
        metavar="N,N,N",
        help="for eagle3, the layers whose inputs it reads (default: 2, half the layers, and three from the end)",
    )
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="prompts or conversations: JSON Lines, JSON, CSV or text (default: built in)",
    )
    add(
        "--minutes",
        type=float,
        default=60.0,
        metavar="N",
        help="for gathering and training, over all runs (default: 60)",
    )
    add(
        "--draft-head",
        dest="start",
        metavar="DIR",
        help="the MTP head to start from (default: the model's own, or a new one)",
    )
    flags.add_host_flags(parser)
    flags.add_pipeline_flags(parser)
    with flags.command():
        _train(vars(parser.parse_args()))


def _train(given: dict[str, Any]) -> None:
    out: Path = given["out"].expanduser()
    if not 0 < given["minutes"] < math.inf:
        raise SettingsError("--minutes must be above zero")
    settings = flags.read_settings({"max_batch": 60} | given | {"strategy": "off"})
    is_eagle3 = given["kind"] == "eagle3"
    if is_eagle3 and "start" in given:
        raise SettingsError("--kind eagle3 trains a new head, so it takes no --draft-head to start from")
    if not is_eagle3 and "boundaries" in given:
        raise SettingsError("--draft-boundaries is for --kind eagle3")
    corpus = read_corpus(given["data"], keep_answers=is_eagle3) if "data" in given else built_in()
    claim_platform(settings)
    from engine.stage.host import Host
    from engine.training.run import TrainingRun
    from models.checkpoint.heads import MANIFEST
    from models.checkpoint.published_head import PublishedHead
    from models.checkpoint.safetensors import SINGLE

    holds_weights = any((out / name).exists() for name in (MANIFEST, "config.json", SINGLE))
    if holds_weights and not has_run(out):
        cure = "choose another --out. To tune an MTP head, give it as --draft-head"
        raise SettingsError(f"{out} holds a model or a finished head, which would be overwritten; {cure}")
    host = Host(settings, given.get("start"), stages=settings.local_stages or 1)
    start = host.head
    if isinstance(start, PublishedHead):
        if "start" in given:
            raise SettingsError(f"only an MTP head can be tuned, and {given['start']} is {start.kind}")
        start = host.head = None  # The one that comes with the model.
    boundaries = _boundaries(given, host.checkpoint.config.num_hidden_layers) if is_eagle3 else ()
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one does not wait for the save.
        interrupted.set()

    try:
        with FileLock(open_run_folder(out) / LOCK, timeout=0):
            run = TrainingRun(host.checkpoint, out, 60 * given["minutes"], interrupted, boundaries)
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, interrupt)
            run.gather(settings, host, corpus)
            if not interrupted.is_set():
                run.teach(start)
    except Timeout:
        raise SettingsError(f"another run is training into {out}") from None
    if interrupted.is_set():
        log.info("interrupted; the same command resumes")
        raise KeyboardInterrupt
    log.info("done; serve it with --draft-head %s", out)


def _boundaries(given: dict[str, Any], depth: int) -> tuple[int, ...]:
    from models.checkpoint.head_formats import default_boundaries
    from models.checkpoint.heads import check_boundaries

    boundaries = tuple(given.get("boundaries") or default_boundaries(depth))
    try:
        check_boundaries(boundaries, count=3, depth=depth)
    except ValueError as error:
        raise SettingsError(f"--draft-boundaries: {error}") from None
    return boundaries
