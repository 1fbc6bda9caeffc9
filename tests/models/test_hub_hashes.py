"""A mirror that sends wrong bytes with the right length and ETag, on the Hugging Face of `test_hub.py`."""

import hashlib
import json
import re

import huggingface_hub
import pytest

from models.checkpoint import checksums, fetching, store
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import compare, report_weights
from models.checkpoint.loader import tensors_of
from models.checkpoint.packing import write_package
from models.errors import ModelError
from models.trunk import Trunk
from tests.damage import zero
from tests.helpers import quiet
from tests.models import test_hub

hub, served = test_hub.hub, test_hub.served
FAILS = "does not match its published hash"


def read(cache_dir, model="example/tiny", layers=range(4)):
    checkpoint = Checkpoint(str(model), cache_dir)
    names = sorted(tensors_of(lambda weights: Trunk(weights, checkpoint.config, layers), checkpoint.tensors))
    checkpoint.tensors.fetch(names, quiet)
    return checkpoint.fields, [checkpoint.tensors.values(name).tobytes() for name in names]


def flipping(suffix, place=-100):
    def spoil(name, data):
        spoilt = bytearray(data)
        if suffix in name:
            spoilt[place % len(data)] ^= 1
        return bytes(spoilt)

    return spoil


def honest(name, data):
    return data


@pytest.mark.parametrize(
    ("form", "suffix", "road"),
    [
        ("ranges", ".safetensors", "whole"),
        ("ranges", ".safetensors", "whole, with no links"),
        ("ranges", ".safetensors", "ranges"),
        ("ranges", "config.json", "whole"),
        ("gguf", ".gguf", "ranges"),
        ("package", "layer-1/d/", "whole"),
    ],
)
def test_bad_bytes_are_refused_on_every_try_and_mended_with_the_mirror(
    hub, served, tmp_path, monkeypatch, form, suffix, road
):
    expected = read(tmp_path, served(form))
    if road == "ranges":
        monkeypatch.setattr(store, "LARGEST_WHOLE", 0)
        hub.headers_for = lambda name, data: {"X-Linked-ETag": hashlib.sha256(data).hexdigest()}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_SYMLINKS", "no links" in road)
    hub.spoil = flipping(suffix)
    for _ in range(2):
        with pytest.raises(ModelError, match=FAILS):
            read(tmp_path)
    assert not [path for path in tmp_path.glob("theirs/*/snapshots/**/*") if suffix in str(path)]
    hub.spoil = honest
    assert read(tmp_path) == expected
    hub.folder = None  # Any further request would fail.
    assert read(tmp_path) == expected


@pytest.mark.parametrize("largest_whole", [0, store.LARGEST_WHOLE])
def test_bytes_that_are_bad_once_are_downloaded_again_in_the_same_start(
    hub, served, tmp_path, monkeypatch, caplog, largest_whole
):
    expected = read(tmp_path, served("ranges"))
    monkeypatch.setattr(store, "LARGEST_WHOLE", largest_whole)
    hub.spoil = lambda name, data: data if FAILS in caplog.text else flipping(".safetensors")(name, data)
    assert read(tmp_path) == expected
    assert FAILS in caplog.text


def test_a_file_that_is_needed_in_part_is_verified_if_the_rest_is_small(hub, served, tmp_path, monkeypatch):
    folder = served("ranges")
    expected = read(tmp_path, folder, range(3))
    entry = Checkpoint(str(folder), tmp_path).tensors._entry("model.layers.1.mlp.up_proj.weight")
    monkeypatch.setattr(fetching, "EXTRA_SHARE", 1)  # The tiny model has too few layers for the real share.
    hub.spoil = flipping(".safetensors", entry.start + 9)
    with pytest.raises(ModelError, match=FAILS):
        read(tmp_path, layers=range(3))
    hub.spoil = honest
    assert read(tmp_path, layers=range(3)) == expected
    kept = sum(path.stat().st_size for path in tmp_path.glob("hub-v1/**/*[0-9]"))
    assert kept < (folder / "model.safetensors").stat().st_size


def test_a_damaged_config_is_not_mended_with_bad_bytes(hub, served, tmp_path):
    expected = read(tmp_path, served("ranges"))
    read(tmp_path)
    zero(next(tmp_path.glob("theirs/*/snapshots/*/config.json")))
    hub.spoil = flipping("config.json")
    with pytest.raises(ModelError, match=FAILS):
        read(tmp_path)
    hub.spoil = honest
    assert read(tmp_path) == expected


@pytest.mark.parametrize(("form", "suffix", "place"), [("ranges", ".safetensors", 8), ("gguf", ".gguf", 0)])
def test_a_header_that_makes_no_sense_is_not_kept(hub, served, tmp_path, form, suffix, place):
    expected = read(tmp_path, served(form))
    hub.spoil = flipping(suffix, place)
    with pytest.raises(ModelError, match=r"is not a \w+ file"):
        read(tmp_path)
    hub.spoil = honest
    assert read(tmp_path) == expected


@pytest.mark.parametrize("largest_whole", [0, store.LARGEST_WHOLE])
def test_a_wrong_header_that_does_make_sense_is_not_served(hub, served, tmp_path, monkeypatch, largest_whole):
    expected = read(tmp_path, served("ranges"))
    monkeypatch.setattr(store, "LARGEST_WHOLE", largest_whole)

    def swap_two_names(name, data):
        first, second = b"layers.1.mlp.up_proj", b"layers.2.mlp.up_proj"
        return re.sub(first + b"|" + second, lambda found: second if found[0] == first else first, data)

    hub.spoil = swap_two_names
    Checkpoint("example/tiny", tmp_path).tensors.has("any")
    hub.spoil = honest
    with pytest.raises(ModelError, match=r"header of \S+ was damaged when it was first read; start again"):
        read(tmp_path)
    assert read(tmp_path) == expected


@pytest.mark.parametrize("largest_whole", [0, store.LARGEST_WHOLE])
def test_bad_bytes_that_an_earlier_release_recorded_as_sound_are_mended(served, tmp_path, monkeypatch, largest_whole):
    expected = read(tmp_path, served("ranges"))
    monkeypatch.setattr(store, "LARGEST_WHOLE", largest_whole)
    read(tmp_path)
    records = list(tmp_path.glob("hub-v1/*/*/model.safetensors/*.sum"))
    for record in records:
        record.write_text(json.dumps({key: json.loads(record.read_text())[key] for key in ("format", "size", "crc32")}))
    piece = max((record.with_suffix("") for record in records), key=lambda path: int(path.name.partition("+")[0]))
    path = piece if piece.exists() else next(tmp_path.glob("theirs/*/snapshots/*/model.safetensors"))
    path.write_bytes(flipping("")("", path.read_bytes()))
    checksums.record(piece, checksums.checksum_of(path, 0 if piece.exists() else int(piece.name.partition("+")[0])))
    assert read(tmp_path) == expected


def test_a_package_from_a_mirror_with_no_hashes_is_held_to_its_own(hub, served, tmp_path):
    expected = read(tmp_path, served("package"))
    hub.headers_for = lambda name, data: {"ETag": hashlib.md5(data).hexdigest()}
    hub.spoil = flipping("layer-1/d/")
    for _ in range(2):
        with pytest.raises(ModelError, match="does not match its checksum"):
            read(tmp_path)
    hub.spoil = honest
    assert read(tmp_path) == expected


def test_bad_bytes_are_not_packed(hub, served, tmp_path):
    served("ranges")
    hub.spoil = flipping(".safetensors")
    with pytest.raises(ModelError, match=FAILS):
        write_package(Checkpoint("example/tiny", tmp_path), tmp_path / "out", "none", quiet)


def test_a_bad_sample_of_stage_0s_own_does_not_refuse_a_worker_for_good(hub, served, tmp_path):
    theirs = Checkpoint(str(served("ranges")), tmp_path)
    name = "model.layers.2.input_layernorm.weight"
    report = report_weights(theirs, range(2, 3))
    hub.spoil = flipping(".safetensors", theirs.tensors._entry(name).start)
    assert compare(Checkpoint("example/tiny", tmp_path), report).difference == name
    hub.spoil = honest
    assert compare(Checkpoint("example/tiny", tmp_path), report) == (None, {})


def test_even_a_small_part_of_a_file_is_verified_if_it_comes_from_a_mirror(hub, served, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "HUB", "https://hub.example")
    local = served("ranges")
    expected = read(tmp_path, local, range(1, 2))
    tensor = Checkpoint(str(local), tmp_path).tensors._entry("model.layers.1.self_attn.o_proj.weight")
    hub.spoil = flipping(".safetensors", tensor.start + 9)
    with pytest.raises(ModelError, match=FAILS):
        read(tmp_path, layers=range(1, 2))
    hub.spoil = honest
    assert read(tmp_path, layers=range(1, 2)) == expected
