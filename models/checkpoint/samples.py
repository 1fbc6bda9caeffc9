"""Whether two hosts hold the same weights, going by a few values of every kind of tensor.

A host's report is its first layer's `layer_digest`, and then `NAME=HASH` for each tensor that it has sampled.
Values are hashed, not bytes, so any lossless copy gives the same report.
"""

import collections
import logging
import math
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from models.checkpoint.checkpoint import DIGESTED_VALUES, Checkpoint, digest_of
from models.checkpoint.files import DOWNLOADS
from models.checkpoint.loader import tensors_of
from models.checkpoint.package import Package
from models.checkpoint.store import Store
from models.errors import ModelError
from models.quant.formats import Format
from models.trunk import Trunk

log = logging.getLogger(__name__)

MOST_SAMPLES = 256  # That one report can make a host read. A stage of GLM has about 45.
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")  # Of a layer or an expert.


def report_weights(checkpoint: Checkpoint, layers: range) -> str:
    """Reads only tensors that a stage with these layers has loaded."""
    if layers not in checkpoint.reports:
        names = tensors_of(lambda weights: Trunk(weights, checkpoint.config, layers), checkpoint.tensors)
        samples = [f"{name}={_sample(checkpoint, name)}" for name in choose_samples(names)]
        checkpoint.reports[layers] = " ".join([checkpoint.layer_digest(layers[0]), *samples])
    return checkpoint.reports[layers]


def find_difference(checkpoint: Checkpoint, layers: range, report: str) -> str | None:
    """Names a tensor in which another host's layers differ from this one's copy of them."""
    digest, *samples = report.split(" ")
    if digest != checkpoint.layer_digest(layers[0]):
        return f"layer {layers[0]}"
    theirs = dict(sample.partition("=")[::2] for sample in samples[:MOST_SAMPLES])
    names = [name for name in theirs if checkpoint.tensors.has(name)]

    def sample_if_there(name: str) -> str | None:
        try:
            return _sample(checkpoint, name)
        except ModelError:  # A host needs only its own layers' files, and needs no network once it has them.
            return None

    with checkpoint.files.without_waiting(), ThreadPoolExecutor(DOWNLOADS) as threads:
        ours = dict(zip(names, threads.map(sample_if_there, names), strict=True))
    for name, sample in ours.items():
        if sample is not None and sample != theirs[name]:
            return name
    unread = [name for name, sample in ours.items() if sample is None]
    if unread:
        message = "layers %d to %d: %d of %d sampled tensors cannot be read here, such as %s, and are not compared"
        log.warning(message, layers[0], layers[-1], len(unread), len(ours), unread[0])
    return None


def choose_samples(names: Iterable[str]) -> list[str]:
    """The first and the last tensor of each kind, such as every expert's `up_proj` in every layer."""
    kinds = collections.defaultdict(list)
    for name in sorted(names, key=lambda name: [int(number) for number in NUMBER.findall(name)]):
        kinds[NUMBER.sub("N", name)].append(name)
    return sorted({name for members in kinds.values() for name in (members[0], members[-1])})


def sample_of(store: Store, name: str, converted_to: Format | None = None) -> str:
    """Of rows from the middle: an embedding's first rows are special tokens, which training may never touch."""
    outputs, *rest = store.describe(name)[1]
    inputs = math.prod(rest)
    count = min(outputs, math.ceil(DIGESTED_VALUES / inputs))
    first = (outputs - count) // 2
    tensor = store.read(name, range(first, first + count), range(inputs))
    return digest_of((tensor.convert(converted_to) if converted_to else tensor).values())


def _sample(checkpoint: Checkpoint, name: str) -> str:
    store = checkpoint.tensors
    if isinstance(store, Package):
        if name in store.manifest.samples:
            return store.manifest.samples[name]
        store.check_present(name)  # An older package lists no samples, and a part cannot be read in part.
    return sample_of(store, name)
