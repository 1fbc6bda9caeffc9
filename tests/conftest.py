import functools
import importlib.metadata
import os
import secrets
import weakref
from pathlib import Path
from unittest import mock

# Before JAX is imported, and for every process that a test starts. Compiling is most of the tests' time, and
# the tuned kernels are not XLA's to optimise.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
QUICK = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # A flag that XLA does not know ends the process.
    QUICK += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", " ".join(QUICK))
# The tests already use every core, and the threads of PyTorch and OpenBLAS spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest

from engine.cluster import page_secrets
from models.kernels.compilers import native_compiler
from models.kernels.cpu.setup import build_library
from models.kernels.cuda.setup import built_kernels
from models.quant.formats import FORMATS
from tests import tiny
from tests.recurrent_mtp import MtpJudge


@pytest.fixture(scope="session")
def cache_dir(request):
    """Kept between runs, in pytest's own cache, so that the kernels are built once."""
    folder = request.config.cache.mkdir("farstage")
    build_library(native_compiler(), folder)
    return folder


@pytest.fixture(scope="session")
def cuda(cache_dir):
    """The CUDA back end, in the emulator."""
    return built_kernels(jax.devices(), FORMATS.values(), cache_dir)[0]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's tiny model and its folder. The GLMs and Qwen3.5 have an MTP layer, and Llama's is a single file."""

    @functools.cache
    def make(family):
        model = tiny.oracle(family)
        folder = tiny.save(model, tmp_path_factory.mktemp(family), sharded=family != "llama")
        if family in tiny.WITH_MTP:
            tiny.add_tensors(folder, tiny.mtp_tensors(tiny.mtp_oracle(model)))
        if family in tiny.RECURRENT:
            tiny.add_tensors(folder, MtpJudge(model).tensors())
        return model, folder

    return make


@pytest.fixture(scope="session")
def aligned(tmp_path_factory):
    """The folder of a family's tiny model, with sizes that every format's blocks divide."""

    @functools.cache
    def make(family):
        model = tiny.oracle(family, **tiny.ALIGNED["all"] | tiny.ALIGNED.get(family, {}))
        folder = tiny.save(model, tmp_path_factory.mktemp(f"aligned-{family}"))
        if family in tiny.WITH_MTP:
            tiny.add_tensors(folder, tiny.mtp_tensors(tiny.mtp_oracle(model)))
        return folder

    return make


@pytest.fixture(scope="session")
def alphabet_model(tmp_path_factory):
    """A GLM that repeats the alphabet after a colon, or counts to 9 after a 0, with a head that knows it."""
    letters, digits = b":abcdefghijklmnopqrstuvwxyza", b"0123456789"
    successors = {now: then for text in (letters, digits) for now, then in zip(text, text[1:], strict=False)}  # noqa: RUF007
    model = tiny.successor_model(successors, "glm")
    folder = tiny.save(model, tmp_path_factory.mktemp("alphabet"))
    tiny.add_tensors(folder, tiny.mtp_tensors(tiny.echoing_mtp(model)))
    return folder


@pytest.fixture(scope="session", autouse=True)
def own_pages_for_each_engine(cache_dir):
    """Tests share `cache_dir`. An engine of this process that uses it has a key of its own, and so starts cold."""
    keys = weakref.WeakKeyDictionary()

    def key_of(host, kept=page_secrets.key_of):
        return keys.setdefault(host, secrets.token_bytes(32)) if host.cache_dir == cache_dir else kept(host)

    with mock.patch.object(page_secrets, "key_of", key_of):
        yield


def pytest_addoption(parser):
    parser.addoption("--allowed-skips", type=Path, help="a file of reasons, one a line; any other skip is a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    allowed = item.config.getoption("--allowed-skips")
    if allowed and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(reason.startswith(line) for line in allowed.read_text().splitlines() if line[:1] not in "#"):
            report.outcome = "failed"
            report.longrepr = f"it was skipped, which {allowed} does not allow: {reason}"
    return report
