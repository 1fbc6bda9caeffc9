"""Writes what commit f64db5b added to `stored/`. It is run as `record.py` is, with a checkout of that commit."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 (It gives NumPy bfloat16.)
import recipes
import safetensors.numpy

import engine
from engine.cluster.worker_id import kept_worker_id

STORED = Path(__file__).parent / "stored"
CACHE = Path("cache")


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", module, f"--cache-dir={CACHE}", *arguments], check=True)


def keep(name, facts):
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
    (STORED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_eagle3():
    sizes = "--minutes=0.05", "--max-batch=4", "--draft-boundaries=0,1,2"
    run("engine.train_mtp", "--model=tiny", "--out=trained", "--kind=eagle3", *sizes)
    folder = Path("trained/training")
    (tree,) = folder.glob("checkpoints/*/default/_METADATA")
    leaves = json.loads(tree.read_text())["tree_metadata"].values()
    arrays = [leaf for leaf in leaves if not leaf["value_metadata"].get("skip_deserialize")]
    shapes = [[[key["key"] for key in leaf["key_metadata"]], leaf["value_metadata"]["write_shape"]] for leaf in arrays]
    paths = [folder / "journal.json", *sorted(folder.glob("*/*/zarr.json"))]
    files = {path.relative_to(folder).as_posix(): path.read_text() for path in paths}
    keep("training-v2", {"files": files, "checkpoint": shapes})

    tensors = safetensors.numpy.load_file("trained/model.safetensors")
    head = {"config": Path("trained/config.json").read_text(), "shapes": {n: t.shape for n, t in tensors.items()}}
    speculation = engine.Speculation.mtp(draft_head=recipes.write_eagle3(Path("head"), head), fixed_window=True)
    with engine.Engine("tiny", cache_dir=CACHE, dtype="float32", speculation=speculation, max_batch=1) as llm:
        pieces = list(llm.complete("Hello", engine.Sampling(temperature=0, max_tokens=12)))
    keep("eagle3", head | {"tokens after Hello": [token for piece in pieces for token in piece.token_ids]})


def record_worker_id():
    socket.gethostname = lambda: "melbourne"
    name = "worker-ids-v1/0.txt"
    with kept_worker_id(CACHE) as worker:
        keep("worker-ids", {"files": {name: (CACHE / name).read_text()}, "id": worker})


def record_card():
    run("bench.gpu", "--device=cuda-emulator", "--out=result")
    shutil.copy("result/gpu-result.json", STORED)


if __name__ == "__main__":
    recipes.write_model(Path("tiny"))
    record_eagle3()
    record_worker_id()
    record_card()
