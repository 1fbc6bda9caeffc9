"""Builds the CUDA kernels for a stage's card, or for the emulator, and checks them."""

from pathlib import Path
from typing import Any

from models.kernels import cases
from models.kernels.build import BuildError
from models.kernels.checks import Workload, find_faults, together
from models.kernels.cuda import layouts
from models.kernels.cuda.backend import CudaKernels
from models.kernels.cuda.library import build_for_card, build_for_emulator, register
from models.quant.formats import BF16, F32

AMPERE = 80
HOPPER = 90
ALIGNMENT = 4  # Kernels load activations four at a time.
MOST_TOP_K = 32
PROMPT_ROWS = 130  # Enough for the kernels that prompts use.


def checked_kernels(device: Any, dtype: str, workload: Workload, cache_dir: Path) -> CudaKernels:
    """For a card, or for the emulator if `device` is a CPU. Raises BuildError, with the cause and its cure."""
    if dtype != "bfloat16":
        raise BuildError(f"the CUDA kernels compute in bfloat16, and this stage in {dtype}; give --dtype bfloat16")
    if reason := unsupported(workload):
        raise BuildError(f"the CUDA kernels need {reason}")
    kernels, library = built_kernels(device, cache_dir)
    if faults := find_faults(checks_for(workload), kernels, library):
        name, fault = next(iter(faults.items()))
        raise BuildError(f"the CUDA kernels' {name} {fault}; please send us the result of `farstage gpu`")
    return kernels


def built_kernels(device: Any, cache_dir: Path) -> tuple[CudaKernels, Path]:
    """Unchecked, and with the library that they are in."""
    if device.platform == "cpu":
        library = build_for_emulator(cache_dir)
        return CudaKernels(register(library, "cpu")), library
    capability = getattr(device, "compute_capability", "").replace(".", "")
    if not capability.isdecimal() or int(capability) < AMPERE:
        raise BuildError(f"the CUDA kernels need an NVIDIA card from Ampere on, and this is a {device.device_kind}")
    library = build_for_card(int(capability), cache_dir)
    return CudaKernels(register(library, "CUDA"), can_overlap=int(capability) >= HOPPER), library


def unsupported(workload: Workload) -> str | None:
    """What the kernels need and this workload lacks, if anything. Every released GLM and MiniMax has it all."""
    shape = workload.kv_shape
    for size in *sorted(workload.input_sizes), shape.size, shape.latent:
        if size % ALIGNMENT:
            return f"sizes that are multiples of {ALIGNMENT}, and this model has one of {size}"
    for form in workload.formats:
        if form.block % layouts.RUN:
            return f"blocks of a multiple of {layouts.RUN} weights, and this model's {form.name} has {form.block}"
    if shape.latent > layouts.LATENT_RANK or (shape.latent and shape.size - shape.latent > layouts.LATENT_ROTATED):
        return f"a latent of at most {layouts.LATENT_RANK} with at most {layouts.LATENT_ROTATED} rotated features"
    if not shape.latent and shape.size > layouts.HEAD_SIZES[-1]:
        return f"heads of at most {layouts.HEAD_SIZES[-1]}, and this model's are {shape.size}"
    for head in workload.head_kv_shapes:
        if not head.latent and (head.size % ALIGNMENT or head.size > layouts.HEAD_SIZES[-1]):
            limit = f"multiples of {ALIGNMENT} up to {layouts.HEAD_SIZES[-1]}"
            return f"attention heads whose sizes are {limit}, and the draft head's are {head.size}"
    if workload.top_k > MOST_TOP_K:
        return f"at most {MOST_TOP_K} experts for each token, and this model takes {workload.top_k}"
    return None


def checks_for(workload: Workload) -> dict[str, cases.Case]:
    """Between them, they launch every kernel that this workload will."""
    checks: dict[str, cases.Case] = {}
    for form in sorted(set(workload.formats) - {F32}, key=repr):
        windows = (cases.linear_case(form, rows, padding=0) for rows in (1, 20, PROMPT_ROWS))
        checks[f"product in {form.name}"] = together(*windows)
    if workload.top_k:
        # Not together: XLA could run their routers at once, and those share counters.
        checks["experts for one row"] = cases.moe_case(BF16, rows=1, padding=0)
        checks["experts for many rows"] = cases.moe_case(BF16, rows=20)
    shape = workload.kv_shape
    attention = cases.attention_case(shape, workload.kv_dtype, context=PROMPT_ROWS, group=workload.group)
    checks[
        f"attention ({workload.group} queries for each of {shape.heads} {workload.kv_dtype} keys of {shape.size})"
    ] = attention
    checks["sampler"] = cases.sampler_case
    return checks
