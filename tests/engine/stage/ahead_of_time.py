"""Builds stages at the released dimensions for devices that are not here. As a script, it compiles for TPU v6e."""

import dataclasses
import json
import re
import sys
from types import SimpleNamespace

import jax

from bench.fixtures.released import RELEASED
from bench.fixtures.synthetic import config_of
from engine.stage.assignment import Assignment
from engine.stage.drafters import drafter_for
from engine.stage.hardware.devices import Devices
from engine.stage.programs import Programs
from engine.stage.step import Model
from models.checkpoint.assumed import Assumed
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init
from models.checkpoint.weights import bytes_of
from models.heads.mtp import MtpHead
from models.kernels.cpu.backend import CpuKernels
from models.kernels.select import layouts_for
from models.quant.formats import FORMATS
from models.sharding import Shard
from models.trunk import Trunk


def programs_of(devices, kernels, model, form, layers=2, last=False, experts=None, pages=8192, in_ram=0, **fields):
    """A middle stage, or the last with any MTP layer. So many layers have their experts `in_ram`, and stream them."""
    config, devices = config_of(model, experts), Devices(devices)
    end, has_head = config.num_hidden_layers - (not last), last and "num_nextn_predict_layers" in RELEASED[model]

    def build(weights):
        trunk = Trunk(weights, config, range(end - layers, end), has_head)
        if not has_head:
            return Model(trunk)
        return Model(trunk, drafter_for(MtpHead(weights / f"model.layers.{end}", config)))

    load = LoadConfig(kernels, shard=devices.local[0][0])
    if in_ram:
        offload = SimpleNamespace(kernels=CpuKernels(SimpleNamespace(vector_width=16), "bfloat16"))
        load = dataclasses.replace(load, offloaded_layers=in_ram, offload=offload)
    abstract, _ = abstract_init(build, Assumed(FORMATS[form]), load)
    fields.setdefault("states", 32 if config.delta_shape(Shard()) else 0)
    assignment = Assignment(range(end - layers, end), "bfloat16", pages, 16, 32768, devices=devices.count, **fields)
    return Programs([abstract], devices, kernels, assignment, streams=bool(in_ram))


def memory_of(programs, traced, devices):
    """In bytes, for each device."""
    found = traced.lower().compile().memory_analysis()
    kernels = re.findall(r"name=(gmm|matmul_\w+|ragged_paged_attention)\b", str(traced.jaxpr))
    return {
        "weights": bytes_of(programs.weights) // devices,
        "cache": bytes_of(programs.cache_shapes),
        "arguments": found.argument_size_in_bytes,
        "in_place": found.alias_size_in_bytes,
        "temporary": found.temp_size_in_bytes,
        "kernels": sorted(set(kernels)),
    }


if __name__ == "__main__":
    from jax.experimental import topologies

    jax.config.update("jax_enable_compilation_cache", False)
    chips, results = topologies.get_topology_desc("v6e:2x2", "tpu").devices, []
    for case in json.loads(sys.argv[1]):
        function, bucket = case.pop("function", "step"), case.pop("bucket", 8)
        programs = programs_of(chips, layouts_for("tpu", "bfloat16"), **case)
        traced = programs.update() if function == "update" else programs.step(bucket)
        print(json.dumps(memory_of(programs, traced, len(chips))), flush=True)
