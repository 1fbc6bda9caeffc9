"""Checks the TPU's Pallas kernels."""

import dataclasses
import logging

from models.kernels import cases
from models.kernels.checks import KernelWorkload, find_faults, together
from models.kernels.tpu.backend import TpuKernels
from models.quant.formats import F32

log = logging.getLogger(__name__)

PROMPT_ROWS = 130  # A kernel has other tiles for a prompt than for a few rows, and is tried with both.


def checked(kernels: TpuKernels, workload: KernelWorkload) -> TpuKernels:
    """The back end without those of its kernels that fail for these weights and this pool."""
    checks = {}
    for form in sorted(set(workload.formats) - {F32}, key=repr):
        checks[f"matmul {form.name}"] = together(cases.moe_case(form), cases.moe_case(form, rows=PROMPT_ROWS))
    checks["attention"] = cases.attention_case(workload.kv_shape, workload.kv_dtype, PROMPT_ROWS, workload.group)
    faults = find_faults(checks, kernels)
    for name, fault in faults.items():
        log.warning("the TPU's %s kernel %s; using its slower reference", name, fault)
    return dataclasses.replace(kernels, failed=frozenset(faults))
