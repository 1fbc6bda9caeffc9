"""Builds the CUDA kernels for a stage's card, or for the emulator, and checks them."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from models.kernels import cases, recurrent_cases
from models.kernels.checks import KernelWorkload, find_faults, together
from models.kernels.compilers import BuildError
from models.kernels.cuda import layouts
from models.kernels.cuda.backend import CudaKernels
from models.kernels.cuda.library import build_libraries, card_builder, emulator_builder, load_on_cards, register
from models.quant.formats import BF16, F32, Format

log = logging.getLogger(__name__)

AMPERE = 80
HOPPER = 90
ALIGNMENT = 4  # Kernels load activations four at a time.
MOST_TOP_K = 32
PROMPT_ROWS = 130  # Enough for the kernels that prompts use.


def checked_kernels(devices: Sequence[Any], dtype: str, workload: KernelWorkload, cache_dir: Path) -> CudaKernels:
    """For a host's cards, or for the emulator if they are CPUs. Raises BuildError, with the cause and its cure."""
    if dtype != "bfloat16":
        raise BuildError(f"the CUDA kernels compute in bfloat16, and this stage in {dtype}; give --dtype bfloat16")
    if reason := unsupported(workload):
        raise BuildError(f"the CUDA kernels need {reason}")
    checks_formats = [BF16] if workload.kv_shape.latent else []
    kernels, library = built_kernels(devices, [*workload.formats, *checks_formats], cache_dir)
    checks = checks_for(workload)
    faults = find_faults(checks, kernels, library)
    if faults and kernels.can_overlap and not find_faults(checks, kernels.without_overlap()):
        log.warning(
            "with overlapped launches the CUDA kernels' %s %s; going on without them", *next(iter(faults.items()))
        )
        return kernels.without_overlap()
    if faults:
        name, fault = next(iter(faults.items()))
        raise BuildError(f"the CUDA kernels' {name} {fault}; please send us the result of `farstage gpu`")
    return kernels


def built_kernels(devices: Sequence[Any], formats: Collection[Format], cache_dir: Path) -> tuple[CudaKernels, Path]:
    """Unchecked, with products in these formats; and the library that has their handler."""
    device = devices[0]
    if device.platform == "cpu":
        handler, products = build_libraries(emulator_builder(cache_dir), formats)
        return CudaKernels(register(handler, "cpu", products), can_overlap=True), handler
    capability = getattr(device, "compute_capability", "").replace(".", "")
    if not capability.isdecimal() or int(capability) < AMPERE:
        raise BuildError(f"the CUDA kernels need an NVIDIA card from Ampere on, and this is a {device.device_kind}")
    handler, products = build_libraries(card_builder(int(capability), cache_dir), formats)
    load_on_cards([handler, *products.values()], [each.local_hardware_id for each in devices])
    return CudaKernels(register(handler, "CUDA", products), can_overlap=int(capability) >= HOPPER), handler


def unsupported(workload: KernelWorkload) -> str | None:
    """What the kernels need and this workload lacks, if anything. Every released GLM, MiniMax and Qwen has it all."""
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
    if (own := workload.sparsity) and (own.size > layouts.INDEX_SIZE or own.heads > layouts.MOST_INDEX_HEADS):
        limit = f"at most {layouts.MOST_INDEX_HEADS} index heads of {layouts.INDEX_SIZE}"
        return f"{limit}, and this model has {own.heads} of {own.size}"
    if workload.top_k > MOST_TOP_K:
        return f"at most {MOST_TOP_K} experts for each token, and this model takes {workload.top_k}"
    return None


def checks_for(workload: KernelWorkload) -> dict[str, cases.Case]:
    """Between them, they launch every kernel that this workload will."""
    checks: dict[str, cases.Case] = {}
    for form in sorted(set(workload.formats) - {F32}, key=repr):
        windows = (cases.linear_case(form, rows, padding=0) for rows in (1, 8, 20, PROMPT_ROWS))
        checks[f"product in {form.name}"] = together(*windows)
        if workload.top_k:
            checks[f"experts in {form.name}"] = together(
                *(cases.moe_case(form, rows, padding=0) for rows in (1, 8, 40))
            )
    shape = workload.kv_shape
    attention = cases.attention_case(shape, workload.kv_dtype, context=PROMPT_ROWS, group=workload.group)
    checks[
        f"attention ({workload.group} queries for each of {shape.heads} {workload.kv_dtype} keys of {shape.size})"
    ] = attention
    if workload.sparsity:
        checks[f"sparse attention ({workload.sparsity}, {shape}, {workload.kv_dtype})"] = cases.attention_case(
            shape, workload.kv_dtype, PROMPT_ROWS, workload.group, sparsity=cases.shrunk(workload.sparsity)
        )
    if delta := workload.delta_shape:
        few_heads = recurrent_cases.shrunk(delta)
        checks[f"delta rule ({few_heads})"] = recurrent_cases.delta_case(few_heads)
        checks["gate"] = recurrent_cases.gate_case
    if workload.streams > 1:
        checks[f"{workload.streams} residual streams"] = recurrent_cases.streams_case(workload.streams)
    checks["sampler"] = cases.sampler_case
    return checks
