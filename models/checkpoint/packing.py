"""Writes a layer package, a part at a time. The manifest is rewritten after each, so that a rerun resumes."""

import collections
import math
import shutil
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from models.checkpoint.checkpoint import Checkpoint, digest_of
from models.checkpoint.files import Folder, Progress, read_text, replacing
from models.checkpoint.heads import NativeHead
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import THREADS, abstract_init, chunk_rows
from models.checkpoint.manifest import parse_manifest
from models.checkpoint.package import MANIFEST, File, Listed, Manifest, Part, open_database, part_of, sha256_of
from models.checkpoint.samples import Sample, choose_samples
from models.errors import ModelError
from models.quant.formats import Format
from models.quant.policy import Slice
from models.trunk import Trunk

TEXTS = "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
LOCK = ".lock"
COMMIT = 256 << 20  # Bytes that wait in RAM before they go to a file.
CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


def write_package(source: Checkpoint, out: Path, quantize: str, progress: Progress) -> Manifest:
    config = source.config
    load_config = LoadConfig(quantize=quantize)
    head = NativeHead(source)
    builds: list[Any] = [lambda weights: Trunk(weights, config, range(config.num_hidden_layers))]
    if head.exists():
        builds.append(head.build)
    parts: dict[str, dict[str, Listed]] = collections.defaultdict(dict)
    formats: dict[str, Format] = {}
    for part in (part for build in builds for part in abstract_init(build, source.tensors, load_config)[1].asked):
        stored = source.tensors.format(part.name, part.shape)
        form = formats[part.name] = load_config.format(stored, part) if _may_quantise(part) else stored
        parts[part_of(part.name)][part.name] = Listed(form.name, form.block, part.shape)
    sizes = {
        name: sum(formats[tensor].bytes_of(listed.shape) for tensor, listed in part.items())
        for name, part in parts.items()
    }

    manifest = _resume(source, out, quantize)
    _check_same_weights(source, out, manifest, formats)
    left = sum(size for name, size in sizes.items() if name not in manifest.parts)
    if left > (free := shutil.disk_usage(out).free):
        raise ModelError(
            f"{out}: the package needs {left / 1e9:.1f} GB more, and the disk has {free / 1e9:.1f} GB free"
        )
    _save(manifest, out)
    for name in TEXTS:
        if (text := source.text(name)) is not None:
            (out / name).write_text(text, encoding="utf-8")
    # All at once, since only a file that is wanted nearly whole can be held against its hash.
    source.tensors.fetch([tensor for name in parts.keys() - manifest.parts.keys() for tensor in parts[name]], progress)
    for name, tensors in parts.items():
        progress("packing", sum(sizes[done] for done in manifest.parts), sum(sizes.values()))
        if name not in manifest.parts:
            _note_samples(source, tensors, formats, manifest)
            manifest.parts[name] = Part(
                tensors=tensors, files=_write_part(source, out / name, tensors, formats, manifest)
            )
            _save(manifest, out)
    manifest.complete = True
    _save(manifest, out)
    return manifest


def _note_samples(source: Checkpoint, names: Collection[str], formats: dict[str, Format], manifest: Manifest) -> None:
    samples = [Sample(name) for name in choose_samples(names)]
    for name in names:
        manifest.zeroed_rows.pop(name, None)
        if rows := source.tensors.zeroed_rows(name):
            manifest.zeroed_rows[name] = rows
            samples += [Sample(name, row) for row in rows]
    for sample in samples:
        manifest.samples[sample.key] = sample.hash_in(source.tensors, converted_to=formats[sample.name])


def _may_quantise(part: Slice) -> bool:
    return part.precision in ("usual", "high")


def _resume(source: Checkpoint, out: Path, quantize: str) -> Manifest:
    """The manifest so far, less any part whose files are not as it says."""
    out.mkdir(parents=True, exist_ok=True)
    digest = source.layer_digest(source.config.num_hidden_layers - 1)
    if (text := read_text(Folder(out), MANIFEST)) is None:
        if any(path.name != LOCK for path in out.iterdir()):
            raise ModelError(f"{out} holds other files; give an empty folder, or one that engine.pack wrote")
        return Manifest(model=source.name, fingerprint=source.fingerprint, source=digest, quantize=quantize)
    manifest = parse_manifest(Manifest, text, str(out / MANIFEST))
    if (manifest.fingerprint, manifest.source, manifest.quantize) != (source.fingerprint, digest, quantize):
        raise ModelError(
            f"{out} holds a package of {manifest.model} with --quantize {manifest.quantize}; choose another --out"
        )
    for name, part in list(manifest.parts.items()):
        if _files_of(out / name) != part.files:
            del manifest.parts[name]
            manifest.complete = False
    return manifest


def _check_same_weights(source: Checkpoint, out: Path, manifest: Manifest, formats: dict[str, Format]) -> None:
    """A fine-tune may share the manifest's `source` with its base, and must not finish the base's package."""
    for name in choose_samples(manifest.samples.keys() & formats.keys()):
        if Sample(name).hash_in(source.tensors, converted_to=formats[name]) != manifest.samples[name]:
            raise ModelError(f"{out} holds a package of {manifest.model}, whose {name} differs; choose another --out")


def _save(manifest: Manifest, out: Path) -> None:
    with replacing(out / MANIFEST) as write:
        write(manifest.model_dump_json().encode())


def _files_of(folder: Path) -> dict[str, File]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): File(path.stat().st_size, sha256_of(path)) for path in paths}


def _write_part(
    source: Checkpoint, folder: Path, tensors: dict[str, Listed], formats: dict[str, Format], manifest: Manifest
) -> dict[str, File]:
    shutil.rmtree(folder, ignore_errors=True)
    database = open_database(folder)

    def write(name: str, transaction: Any) -> None:
        form = formats[name]
        (outputs, *rest) = tensors[name].shape
        inputs = math.prod(rest)
        arrays = {}
        step = chunk_rows(tensors[name].shape)
        for plane, (covers, dtype) in form.planes().items():
            grid = {"name": "regular", "configuration": {"chunk_shape": [step, inputs // covers]}}
            metadata = {
                "shape": [outputs, inputs // covers],
                "data_type": dtype.name,
                "chunk_grid": grid,
                "codecs": CODECS,
            }
            spec = {"driver": "zarr3", "metadata": metadata}
            place = database / f"{name}/{plane}/"
            arrays[plane] = tensorstore.open(spec, kvstore=place, create=True, transaction=transaction).result()
        for start in range(0, outputs, step):
            tensor = source.tensors.read(name, range(outputs)[start : start + step], range(inputs)).convert(form)
            for plane, lines in tensor.planes.items():
                arrays[plane][start : start + len(lines)].write(np.ascontiguousarray(lines)).result()
            if not start and name.endswith(("self_attn.o_proj.weight", "linear_attn.out_proj.weight")):
                manifest.digests[int(name.split(".")[2])] = digest_of(tensor.values())

    try:
        with ThreadPoolExecutor(THREADS) as threads:
            for batch in _batches({name: formats[name].bytes_of(listed.shape) for name, listed in tensors.items()}):
                with tensorstore.Transaction(atomic=True) as transaction:
                    list(threads.map(write, batch, [transaction] * len(batch)))
    except ValueError as error:  # TensorStore's only kind.
        cause = "the disk is full" if "No space left" in str(error) else str(error).splitlines()[0][:200]
        raise ModelError(f"cannot write {folder}: {cause}; run the same command to resume") from None
    return _files_of(folder)


def _batches(sizes: dict[str, int]) -> Sequence[list[str]]:
    batches: list[list[str]] = []
    held = COMMIT
    for name, size in sizes.items():
        if held + size > COMMIT:
            batches.append([])
            held = 0
        batches[-1].append(name)
        held += size
    return batches
