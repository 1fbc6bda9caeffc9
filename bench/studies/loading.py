"""Measure a stage's memory and reading while it loads, from a synthetic checkpoint with MiniMax-M2.7's real layers."""

import json
import math
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bench.fixtures import random_gguf, released, synthetic
from engine.cli import flags
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from models.checkpoint.assumed import Assumed
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init, tensors_of
from models.checkpoint.packing import write_package
from models.checkpoint.weights import bytes_of
from models.kernels.select import layouts_for
from models.quant.formats import BF16, FP8
from models.trunk import Trunk

MODEL = "minimax-m2.7"
LAYERS = {"FP8": 3, "Q4_K": 4, "package": 4}  # Each is then over 8 GB.


def main() -> None:
    parser = flags.Parser("bench.loading", __doc__)
    parser.add_argument("--dir", type=Path, required=True, help="for the checkpoints, about 35 GB, which are kept")
    parser.add_argument("--formats", type=flags.list_of(str), default=tuple(LAYERS), help="default: FP8,Q4_K,package")
    parser.add_argument("--experts", type=int, metavar="N", help="fewer than 256, for a quick trial")
    given = vars(parser.parse_args())
    with flags.command():
        if not set(given["formats"]) <= LAYERS.keys():
            raise SettingsError(f"--formats takes {', '.join(LAYERS)}")
        print(
            "| checkpoint | GB | stage's own, GB | held / own | read / own | peak, GB | 1.2 x held + 1 | s |\n"
            + "|---" * 8
            + "|"
        )
        for form in given["formats"]:
            folder = _in_new_process(_write, given["dir"], form, given.get("experts"))
            whole = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            own, held, read, peak, seconds = _in_new_process(_load_last_stage, folder, form)
            cells = whole / 1e9, own / 1e9, held / own, read / own, peak / 1e9, 1.2 * held / 1e9 + 1
            print(f"| {form} | {' | '.join(f'{cell:.2f}' for cell in cells)} | {seconds:.0f} |", flush=True)


def _in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _load_last_stage(folder: Path, form: str) -> tuple[int, int, int, int, float]:
    """Two layers and the head, until the stage is ready. Reads are counted by the operating system."""
    host = Host(HostSettings(model=str(folder), device="cpu"), None)
    layers = range(LAYERS[form] - 2, LAYERS[form])
    store = host.checkpoint.tensors
    load_config = LoadConfig(layouts_for("cpu", "bfloat16"))
    trunk, source = abstract_init(lambda weights: Trunk(weights, host.checkpoint.config, layers), store, load_config)
    own = store.stored_bytes({part.name for part in source.asked})
    process = psutil.Process()
    start = time.monotonic()
    marks = dict[str, int]()

    def progress(activity: str, done: int, total: int) -> None:
        marks[activity] = (
            process.io_counters().read_chars if activity == "loading" and done == total else marks.get(activity, 0)
        )

    before = process.io_counters().read_chars
    host.load(Assignment(layers, "bfloat16", 256, 1, 4096), progress)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return own, bytes_of(trunk), marks["loading"] - before, peak, time.monotonic() - start


def _write(root: Path, form: str, experts: int | None) -> Path:
    folder = root / f"{form}-{experts or 256}"
    fields = released.fields_of(MODEL, experts, num_hidden_layers=LAYERS[form])
    if not (done := root / f"{folder.name}.done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        if form == "package":
            write_package(Checkpoint(str(_write(root, "Q4_K", experts)), root), folder, "none", lambda *_: None)
        elif form == "Q4_K":
            random_gguf.write(folder / "synthetic.gguf", MODEL, LAYERS[form], experts)
        else:
            config = synthetic.config_of(MODEL, experts, num_hidden_layers=LAYERS[form])
            _write_fp8(
                folder, fields, tensors_of(lambda weights: Trunk(weights, config, range(LAYERS[form])), Assumed(BF16))
            )
        done.touch()
    return folder


def _small_bytes(size: int) -> np.ndarray:
    """Bytes under 32 are small finite numbers in every format."""
    return np.resize(np.random.default_rng(0).integers(0, 32, 1 << 20, np.uint8), size)


def _write_fp8(folder: Path, fields: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
    quantisation = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (folder / "config.json").write_text(json.dumps(fields | quantisation))
    tensors: dict[str, tuple[str, int, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        if "block_sparse_moe" in name and "experts" not in name:
            tensors[name] = "F32", 4, shape
        elif Assumed(FP8).format(name, shape).quantised:
            tensors |= {
                name: ("F8_E4M3", 1, shape),
                f"{name}_scale_inv": ("F32", 4, tuple(side // 128 for side in shape)),
            }
        else:
            tensors[name] = "BF16", 2, shape
    header = {}
    end = 0
    for name, (dtype, size, shape) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end := end + size * math.prod(shape))}
    with open(folder / "model.safetensors", "wb") as file:
        text = json.dumps(header).encode()
        block = _small_bytes(1 << 26)
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(block)):
            file.write(block[: end - start].data)
