"""Names the arithmetic of a stage, so that KV on disk is used only where it would come out the same again."""

import functools
import hashlib
from pathlib import Path

import jaxlib

import models
from engine.stage.hardware.machine import Machine
from models.checkpoint.load_config import LoadConfig


def arithmetic_of(machine: Machine, config: LoadConfig, streams: bool) -> str:
    """The CPU kernels' file is named by their compiler and instruction set."""
    uses_cpu_kernels = machine.platform == "cpu" or config.offloaded_layers
    library = machine.library.path.stem if machine.library and uses_cpu_kernels else ""
    back_end = config.kernels.name, machine.local[0].device_kind, library, jaxlib.__version__, _source_digest()
    placing = config.shard.count, config.offloaded_layers, streams
    return hashlib.sha256(repr((back_end, placing)).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    """Of the code that turns weights and tokens into KV."""
    digest = hashlib.sha256()
    engine = Path(__file__).parents[1]
    roundings = engine / "activations.py", engine / "cluster" / "compact.py"
    for path in *sorted(Path(models.__file__).parent.rglob("*")), *sorted((engine / "stage").rglob("*")), *roundings:
        if path.suffix in (".py", ".h", ".cc", ".cu"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
