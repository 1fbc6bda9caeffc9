"""What release 0.2.0 (commit 7524062) stored opens whole. Weights and secrets are rebuilt around what it wrote."""

import json
import threading
from contextlib import closing

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as orbax
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from bench import run as bench_run
from bench import simulate
from bench.serving import results
from engine import Engine, Sampling, Speculation
from engine.cluster.worker import Worker
from engine.config.settings import HostSettings
from engine.planner.splits import LastSplit
from engine.stage.host import Host
from engine.training.run import TrainingRun
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import find_head
from models.checkpoint.packing import write_package
from tests.compatibility import recipes
from tests.helpers import finish, load_layers, quiet
from tests.in_process import run_main
from tests.workers import fake_stages


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def rebuild_package(released, trunk, folder):
    """Every key and value of its databases is the release's, and so is its manifest but for the files' names."""
    manifest = released["manifest"]
    write_package(trunk, folder, manifest["quantize"], quiet)
    assert recipes.package_contents(folder) == released["contents"]
    for name, part in json.loads((folder / "farstage.json").read_text())["parts"].items():
        manifest["parts"][name]["files"] = part["files"]
    write_files(folder, {"farstage.json": json.dumps(manifest)})
    return folder


def rebuild_head(released, folder):
    """The manifest names the tensors by their hash, so it opens only if they are the release's."""
    write_files(folder, {"head.json": released["manifest"]})
    with orbax.PyTreeCheckpointer() as checkpointer:
        weights = json.loads(released["manifest"])["weights"]
        checkpointer.save(folder / weights, recipes.head_tensors(released["shapes"]))
    return folder


@pytest.fixture
def trunk(recipe_model, cache_dir):
    return Checkpoint(str(recipe_model), cache_dir)


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_a_package_gives_every_tensor_that_it_did(stored, trunk, tmp_path, cache_dir, quantize):
    released = stored("packages")[quantize]
    package = Checkpoint(str(rebuild_package(released, trunk, tmp_path)), cache_dir)
    assert recipes.tensors_digest(package.tensors, released["manifest"]) == released["values"]
    assert package.layer_digest(1) == released["manifest"]["digests"]["1"]


def test_a_head_drafts_for_a_package_and_the_text_is_the_releases(stored, trunk, tmp_path, cache_dir):
    released = stored("head")
    package = rebuild_package(stored("packages")["none"], trunk, tmp_path / "package")
    head = rebuild_head(released, tmp_path / "head")
    assert find_head(trunk, str(head), cache_dir).tensors().keys() == released["shapes"].keys()
    speculation = Speculation.mtp(draft_head=str(head), fixed_window=True)
    with Engine(package, cache_dir=cache_dir, dtype="float32", speculation=speculation, max_batch=1) as llm:
        tokens, timings = finish(llm.complete("Hello", Sampling(temperature=0, max_tokens=12)))
    assert tokens == released["tokens after Hello"]
    assert timings.draft_n > 0


def test_a_training_run_resumes_from_its_journal_states_and_checkpoint(stored, trunk, tmp_path, cache_dir):
    released = stored("training")
    folder = tmp_path / "training"
    write_files(folder, released["files"])
    states = recipes.values("states", (256, recipes.HIDDEN)).astype(ml_dtypes.bfloat16)
    facts = np.array([(line, line, line > 9) for line in range(256)], "<i4")  # Token, position, and who wrote it.
    write_files(folder, {"train/states/c/0/0": states.tobytes(), "train/tokens/c/0/0": facts.tobytes()})
    tensors = recipes.head_tensors(stored("head")["shapes"])
    state = {}
    for *parents, name in released["checkpoint"]:
        node = state
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = jax.numpy.asarray(np.int32(20) if name == "count" else tensors[name])
    moments = (None, state["1"]["1"], {"inner_state": None})  # Of Optax's three transforms, only Adam has a state.
    with orbax.CheckpointManager(folder / "checkpoints") as checkpoints:
        checkpoints.save(20, args=orbax.args.StandardSave((state["0"], moments)))

    interrupted = threading.Event()
    interrupted.set()  # It saves the head that it resumed from, and takes no step.
    run = TrainingRun(trunk, tmp_path, 60, interrupted)
    assert run.journal.model_dump(mode="json").items() >= json.loads(released["files"]["journal.json"]).items()
    lines = run._train.read([0], 256)
    np.testing.assert_array_equal(lines.states[0], states)
    np.testing.assert_array_equal(np.stack([lines.tokens[0], lines.positions[0], lines.replied[0]], axis=1), facts)
    run.teach(None)
    resumed = find_head(trunk, str(tmp_path), cache_dir).tensors()
    for name in state["0"]:
        np.testing.assert_array_equal(resumed[name], tensors[name])


def test_a_key_joins_two_stages(stored_folder, recipe_model, tmp_path, cache_dir):
    template = (stored_folder / "key-without-its-secret.txt").read_text()
    released = x509.load_pem_x509_certificate(template.encode())
    private = ec.generate_private_key(released.public_key().curve)
    certificate = x509.CertificateBuilder(
        issuer_name=released.issuer,
        subject_name=released.subject,
        public_key=private.public_key(),
        serial_number=released.serial_number,
        not_valid_before=released.not_valid_before_utc,
        not_valid_after=released.not_valid_after_utc,
        extensions=list(released.extensions),
    ).sign(private, released.signature_hash_algorithm)
    text = template.replace(
        released.public_bytes(Encoding.PEM).decode(), certificate.public_bytes(Encoding.PEM).decode()
    )
    secret = private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    write_files(tmp_path, {"key": text.replace("{PKCS8}", secret)})

    common = {"model": recipe_model, "cache_dir": cache_dir, "cluster_key": tmp_path / "key"}
    with (
        fake_stages(),
        closing(Host(HostSettings(**common), None)) as host,
        closing(Worker(host, "127.0.0.1:0")) as worker,
        Engine(peers=[worker.address], **common) as llm,
    ):
        assert len(finish(llm.complete("Hello", Sampling(max_tokens=3)))[0]) == 3


def test_a_result_file_is_read_compared_and_simulated(stored, stored_folder, recipe_model, cache_dir, capsys):
    path = stored_folder / "driver-result.json"
    released = stored("driver-result")
    for row, original in zip(results.read(path)["rows"], released["rows"], strict=True):
        assert row.items() >= original.items()
    assert run_main(bench_run.main, "--compare", path, path).returncode == 0
    assert capsys.readouterr().out.count("1.00x") == len(released["rows"])
    done = run_main(simulate.main, "--like", path, "--tokenizer", recipe_model, "--cache-dir", cache_dir)
    assert done.returncode == 0, done.stderr
    assert ", ".join(f"{row['tokens_per_second']:.1f}" for row in released["rows"]) in capsys.readouterr().out


def test_downloaded_layers_load_with_no_network(stored, recipe_model, tmp_path, monkeypatch):
    released = stored("caches")
    write_files(tmp_path, released["texts"])
    data = (recipe_model / "model.safetensors").read_bytes()
    for name, digest in released["spans"].items():
        start, size = map(int, name.rpartition("/")[2].replace("head", "0").split("+"))
        assert recipes.digest(data[start : start + size]) == digest
        write_files(tmp_path, {name: data[start : start + size]})
    for name in released["in Hugging Face's cache"]:
        write_files(tmp_path / "theirs", {name: (recipe_model / name.rpartition("/")[2]).read_bytes()})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "theirs"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def weights(model):
        return jax.device_get(jax.tree.leaves(load_layers(model, range(1, 2), tmp_path)))

    np.testing.assert_equal(weights("example/tiny"), weights(recipe_model))


def test_a_kept_split_is_found(stored, tmp_path):
    write_files(tmp_path, stored("caches")["texts"])
    assert LastSplit(tmp_path, "example/tiny", ["melbourne:9000"]).read() == [1, 3]
