"""Run as a script with JAX's CUDA plugin on the path: has XLA compile a stage for an H100 that is not here."""

import json
import re
import sys
from pathlib import Path

from jax.experimental import topologies

from engine.stage.hardware.devices import Devices
from models.checkpoint.weights import bytes_of
from models.kernels.cuda import library
from models.kernels.cuda.backend import CudaKernels
from tests.engine.stage.ahead_of_time import programs_of

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 } driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
}
"""
WINDOW_ARRAYS = 3  # Its words, its activations and its masks.
# XLA sees only the handler, so a library with no kernel will do, and builds in a third of the time.
NO_KERNELS = f"""
#include "{library.SOURCES}/handler.h"
const farstage::Catalogue& farstage::own_kernels() {{
  static const Catalogue none;
  return none;
}}
"""


def main(folder, cases):
    source = folder / "source" / "handler.cu"
    source.parent.mkdir(exist_ok=True)
    source.write_text(NO_KERNELS)
    for number, case in enumerate(cases):
        count, bucket = case.pop("devices"), case.pop("bucket")
        devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{count}").devices
        handler = library.card_builder(90, folder)(source, (), "the handler")
        programs = programs_of(devices, CudaKernels(library.register(handler, "CUDA"), can_overlap=True), **case)
        dump = folder / str(number)
        options = Devices(devices).compiler_options() | {"xla_dump_to": str(dump)}
        memory = programs.step(bucket).lower().compile(options).memory_analysis()
        (thunks,) = dump.glob("*thunk_sequence_after_thunk_passes.txt")
        (program,) = dump.glob("*gpu_after_optimizations.txt")
        (buffers,) = dump.glob("*buffer-assignment.txt")
        result = {
            "thunks": thunks.read_text(),
            "moving": moving_in_layers(program.read_text(), buffers.read_text()),
            "cache_in_place": memory.alias_size_in_bytes == bytes_of(programs.cache_shapes),
            "temporary": memory.temp_size_in_bytes,
        }
        print(json.dumps(result), flush=True)


def moving_in_layers(program, assignment):
    """The buffers of the calls that multiply, and of the collectives, that have a new address in every step.

    Those are the step's outputs, unless they update an input in place; and its last inputs, which are the window.
    """
    last_input = max(map(int, re.findall(r"^allocation \d+:.* parameter (\d+),", assignment, re.MULTILINE)))
    moving = set()  # Each is an instruction's name, and its index if the instruction has several results.
    for header, *values in (block.splitlines() for block in assignment.split("\n\n")[0].split("allocation ")[1:]):
        parameter = re.search(r"parameter (\d+),", header)
        if int(parameter[1]) > last_input - WINDOW_ARRAYS if parameter else "maybe-live-out" in header:
            arrays = [value for value in values if not re.search(r"\): \(", value)]  # A tuple is only a table.
            moving.update(re.findall(r"value: <\d+ ([\w.-]+)(?:\{(\d*)\})?", "\n".join(arrays)))
    assert moving
    views = re.findall(r"%([\w.-]+) = \S+ (?:get-tuple-element|bitcast)\(%([\w.-]+)\)(?:, index=(\d+))?", program)
    sources = {(name, ""): (source, index) for name, source, index in views}
    used = set()
    for line in program.splitlines():
        if re.search(r"product_| all-reduce", line):
            own, *operands = re.findall(r"%([\w.-]+)", line)
            used.update(value for value in moving if value[0] == own)
            for value in ((name, "") for name in operands):
                while value in sources:
                    value = sources[value]
                used.add(value)
    return sorted(used & moving)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
