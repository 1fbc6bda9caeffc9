"""Writes `stored/` by running a release. The tests need only what it wrote.

In an empty folder, with a checkout of the release at RELEASE:

    PYTHONPATH=RELEASE python PATH/TO/tests/compatibility/record.py

It imports modules by the names that they had at commit 7524062. It keeps no weights and no private key.
"""

import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

STORED = Path(__file__).parent / "stored"
CACHE = Path("cache")
MODEL = "--model=tiny", f"--cache-dir={CACHE}"

# Hugging Face's client reads its address when it is imported.
hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(Path("theirs").absolute())}

import recipes  # noqa: E402
from engine.cluster.splits import LastSplit  # noqa: E402
from engine.command import COMMANDS as SUBCOMMANDS  # noqa: E402

import engine  # noqa: E402
from models.checkpoint.checkpoint import Checkpoint  # noqa: E402
from models.checkpoint.heads import find_head, save_head  # noqa: E402
from tests.helpers import load_layers, served  # noqa: E402
from tests.models.test_hub import Hub  # noqa: E402


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def keep(name, facts):
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
    (STORED / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def texts_under(folder, *patterns):
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def record_packages():
    facts = {}
    for quantize in "none", "int8", "int4":
        out = Path(f"package-{quantize}")
        run("engine.pack", *MODEL, f"--out={out}", f"--quantize={quantize}")
        manifest = json.loads((out / "farstage.json").read_text())
        facts[quantize] = {
            "manifest": manifest,
            "contents": recipes.package_contents(out),
            "values": recipes.tensors_digest(Checkpoint(str(out), CACHE).tensors, manifest),
        }
    keep("packages", facts)


def record_training():
    run("engine.train_mtp", *MODEL, "--out=trained", "--minutes=0.05", "--max-batch=4")
    folder = Path("trained/training")
    (tree,) = folder.glob("checkpoints/*/default/_METADATA")
    leaves = json.loads(tree.read_text())["tree_metadata"].values()
    arrays = [leaf for leaf in leaves if not leaf["value_metadata"].get("skip_deserialize")]
    paths = [[key["key"] for key in leaf["key_metadata"]] for leaf in arrays]
    keep("training", {"files": texts_under(folder, "journal.json", "*/*/zarr.json"), "checkpoint": paths})

    trunk = Checkpoint("tiny", CACHE)
    trained = find_head(trunk, "trained", CACHE)
    shapes = {name: tensor.shape for name, tensor in trained.tensors().items()}
    save_head(Path("head"), trunk, recipes.head_tensors(shapes), trained.manifest.width, [0.5, 0.25, 0.125])
    speculation = engine.Speculation.mtp(mtp_head="head")
    # In bfloat16, the instruction set would decide a near tie.
    with engine.Engine("package-none", cache_dir=CACHE, dtype="float32", speculation=speculation) as llm:
        pieces = llm.complete("Hello", engine.Sampling(temperature=0, max_tokens=12))
        tokens = [token for piece in pieces for token in piece.token_ids]
    keep("head", {"manifest": Path("head/head.json").read_text(), "shapes": shapes, "tokens after Hello": tokens})


def record_key():
    run("engine.keygen", "key")
    private = re.compile("-----BEGIN PRIVATE KEY-----.*-----END PRIVATE KEY-----\n", re.DOTALL)
    (STORED / "key-without-its-secret.txt").write_text(private.sub("{PKCS8}", Path("key").read_text()))


def record_result():
    Path("prompts.txt").write_text("Hello\n")
    sizes = "--rtt-ms=5", "--repeats=2", "--max-tokens=12"
    run("bench.run", *MODEL, "--corpus=prompts.txt", *sizes, "--out=result")
    shutil.copy("result/driver-result.json", STORED)


def record_caches():
    hub.RequestHandlerClass = Hub
    vars(hub).update(sent=[], commit="a" * 40, folder=Path("tiny"), drops=0)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    load_layers("example/tiny", range(1, 2), CACHE)
    LastSplit(CACHE, "example/tiny", ["melbourne:9000"]).write([1, 3])
    texts = texts_under(CACHE, "hub-v1/*/revisions/*", "hub-v1/*/*/files.json", "splits-v1/*")
    spans = sorted(CACHE.glob("hub-v1/*/*/model.safetensors/*"))
    digests = {path.relative_to(CACHE).as_posix(): recipes.digest(path.read_bytes()) for path in spans}
    whole = sorted(path.relative_to("theirs").as_posix() for path in Path("theirs").glob("*/snapshots/*/*"))
    keep("caches", {"texts": texts, "spans": digests, "in Hugging Face's cache": whole})


def record_interface():
    with served("tiny", CACHE, {"served_model_name": "tiny"}, local_stages=2) as url:
        keep("routes", recipes.answers_of(url))
        metrics = recipes.metrics_of(url)
    subcommands = {name: module for name, (module, _) in SUBCOMMANDS.items()}
    keep("names", {"imports": engine.__all__, "subcommands": subcommands, "metrics": metrics})


if __name__ == "__main__":
    recipes.write_model(Path("tiny"))
    record_packages()
    record_training()
    record_key()
    record_result()
    record_caches()
    record_interface()
