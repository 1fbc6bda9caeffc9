"""Why JAX does not see an NVIDIA card that the machine has."""

import importlib.util
import os
from pathlib import Path

from models.kernels.cuda import driver

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA = "0x10de"
DISPLAY_CONTROLLER = "0x03"  # The first byte of a PCI class. Cards without a display have it too.
OLDEST_CUDA = 13000  # As the driver spells 13.0, which came with its release 580.


def are_hidden() -> bool:
    return os.environ.get("JAX_PLATFORMS") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def has_plugin() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


def has_card() -> bool:
    """Not if the user has hidden it."""
    return not are_hidden() and any(
        vendor.read_text().strip() == NVIDIA and vendor.with_name("class").read_text().startswith(DISPLAY_CONTROLLER)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def what_is_missing() -> str:
    """The cause, and its cure."""
    try:
        version = driver.cuda_version()
    except OSError:
        return "NVIDIA's driver was not found; install release 580 or later, and give a container `--gpus all`"
    if version < OLDEST_CUDA:
        cuda = f"{version // 1000}.{version % 1000 // 10}"
        return f"NVIDIA's driver is for CUDA {cuda}, and JAX needs 13; install release 580 or later"
    if not has_plugin():
        return "JAX's CUDA plugin is not installed; `pip install 'farstage[cuda]'` brings it"
    return "JAX could not start it; see whether `nvidia-smi` can"
