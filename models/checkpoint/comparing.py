"""Whether two hosts hold the same weights.

A host's *report* has the hash of a sample from every kind of tensor in each of its layers, and of rows from every long
run of zeros that it has there. Another host reads the same values from its own copy.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import DOWNLOADS
from models.checkpoint.loader import tensors_of
from models.checkpoint.package import Package
from models.checkpoint.samples import LAYER_KEY, Sample, choose_samples, hash_of, is_known
from models.checkpoint.zeros import spread
from models.errors import ModelError
from models.trunk import Trunk

log = logging.getLogger(__name__)

Report = Mapping[str, str]  # The hash of each sample, by its key.
MOST_ZEROED_ROWS = 4096  # In one report.
MOST_SAMPLES = 8192  # That another host can make this one read. A layer of GLM has about 25.


class Comparison(NamedTuple):
    difference: str | None  # The key of a sample that differs.
    unread: dict[str, str]  # The part of the report that this host cannot check.


def report_weights(checkpoint: Checkpoint, layers: range) -> Report:
    """Reads only tensors that a stage with these layers has loaded."""
    if not (report := checkpoint.reports.get(layers)):
        keys = [*(f"layer {layer}" for layer in layers), *choose_samples(_names_of(checkpoint, layers))]
        report = {**_report_zeros(checkpoint, layers), **{key: hash_of(checkpoint, key) for key in keys}}
        checkpoint.reports[layers] = report
    return report


def zeros_in(report: Report) -> Report:
    return {key: value for key, value in report.items() if Sample.of(key).zeroed_row is not None}


def read_samples(checkpoint: Checkpoint, keys: Iterable[str]) -> Report:
    """Those that can be read at once. A host needs only its own layers' files, and no network once it has them."""

    def read(key: str) -> str | None:
        try:
            with checkpoint.files.without_waiting():
                return hash_of(checkpoint, key) if is_known(checkpoint, key) else None
        except ModelError:
            return None

    bounded = list(keys)[:MOST_SAMPLES]
    with ThreadPoolExecutor(DOWNLOADS) as threads:
        return {key: value for key, value in zip(bounded, threads.map(read, bounded), strict=True) if value}


def compare(checkpoint: Checkpoint, report: Report) -> Comparison:
    """Holds another host's report against this one's copy."""
    keys = [key for key in report if is_known(checkpoint, key)]
    if not isinstance(checkpoint.tensors, Package):  # Only a package's layer digests may be all that it can offer.
        keys = [key for key in keys if not LAYER_KEY.fullmatch(key)]
    keys.sort(key=lambda key: (Sample.of(key).zeroed_row is None, bool(LAYER_KEY.fullmatch(key)), key))
    ours: dict[str, str] = {}
    for batch in keys[:DOWNLOADS], keys[DOWNLOADS:MOST_SAMPLES]:  # Another model shows in the first few.
        ours |= read_samples(checkpoint, batch)
        for key in batch:
            if key in ours and ours[key] != report[key] and _read_afresh(checkpoint, key) != report[key]:
                return Comparison(key, unread={})
    return Comparison(None, unread={key: report[key] for key in keys if key not in ours})


def first_difference(report: Report, other: Report) -> str | None:
    return next((key for key in sorted(report) if other.get(key, report[key]) != report[key]), None)


def refusal(key: str) -> str:
    """About the host whose report differs there."""
    sample = Sample.of(key)
    if sample.zeroed_row is None:
        return f"its weights are not ours, in {key}; give every host the same --model"
    cure = "copy its files again, and restart it"
    return f"its weights are not ours, in {sample.name}, where it has a long run of zeros; {cure}"


def warn_of_unread(unread: Collection[str], layers: range) -> None:
    if unread:
        message = "layers %d to %d: no other host can read %d of their samples, such as %s, so those are not compared"
        log.warning(message, layers[0], layers[-1], len(unread), min(unread))


def _report_zeros(checkpoint: Checkpoint, layers: range) -> Report:
    names = _names_of(checkpoint, layers)
    with ThreadPoolExecutor(DOWNLOADS) as threads:
        zeroed = zip(names, threads.map(checkpoint.tensors.zeroed_rows, names), strict=True)
        keys = [Sample(name, row).key for name, rows in zeroed for row in rows]
    return {key: hash_of(checkpoint, key) for key in spread(keys, MOST_ZEROED_ROWS)}


def _names_of(checkpoint: Checkpoint, layers: range) -> list[str]:
    return list(tensors_of(lambda weights: Trunk(weights, checkpoint.config, layers), checkpoint.tensors))


def _read_afresh(checkpoint: Checkpoint, key: str) -> str | None:
    """No hash covers a sample that was downloaded alone, so the fault may be in ours."""
    try:
        with checkpoint.files.without_waiting(), checkpoint.files.afresh():
            return hash_of(checkpoint, key)
    except ModelError:
        return None
