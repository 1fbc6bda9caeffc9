"""A card's first start, against a stand-in for NVIDIA's driver."""

import ctypes
import logging
import os
import types

import jax
import numpy as np
import pytest

from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.hardware import card_memory, cards, machine
from engine.stage.hardware.devices import Devices
from engine.stage.hardware.machine import find_devices
from models.cache import KvShape
from models.errors import ModelError
from models.kernels.checks import KernelWorkload
from models.kernels.cpu.library import ExpertServer
from models.kernels.cpu.offload import RamExperts
from models.kernels.cuda import driver
from models.kernels.cuda.bus import CudaBus
from models.kernels.select import KernelSelector
from models.quant.formats import BF16
from tests.helpers import Stages, random_tokens

GIB = 2**30


class StandInDriver:
    """Its cards have these free and total GiB. Any other function succeeds, unless it `refuses`."""

    def __init__(self, memories, refuses=()):
        self.memories, self.refuses, self.current, self.retained = memories, refuses, [], 0

    def __getattr__(self, name):
        def call(*arguments):
            if name in self.refuses:
                return 2
            self._answer(name, arguments)
            return 0

        return call

    def _answer(self, name, arguments):
        if name == "cuDeviceGetCount":
            arguments[0]._obj.value = len(self.memories)
        elif name == "cuDeviceGet":
            arguments[0]._obj.value = arguments[1]
        elif name == "cuDevicePrimaryCtxRetain":
            arguments[0]._obj.value, self.retained = 1 + arguments[1], self.retained + 1
        elif name == "cuDevicePrimaryCtxRelease_v2":
            self.retained -= 1
        elif name == "cuCtxPushCurrent_v2":
            self.current.append(arguments[0].value - 1)
        elif name == "cuCtxPopCurrent_v2":
            self.current.pop()
        elif name == "cuMemGetInfo_v2":
            for answer, gib in zip(arguments, self.memories[self.current[-1]], strict=True):
                answer._obj.value = int(gib * GIB)
        elif name == "cuGetErrorName":
            arguments[1]._obj.value = b"CUDA_ERROR_OUT_OF_MEMORY"


@pytest.fixture
def claimed(monkeypatch):
    """The fraction of each card that JAX is told to take."""

    def claim(memories, memory_gib=None, stages=1, gpus=None, used=None, **environment):
        stand_in = StandInDriver(memories)
        monkeypatch.setattr(driver, "library", lambda: stand_in)
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(cards, "has_plugin", lambda: True)
        card_memory.claim(memory_gib, stages, gpus, used)
        assert (stand_in.retained, stand_in.current) == (0, []), "JAX finds no context of ours"
        assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in environment, "an allocator that grows overshoots"
        return float(environment.get(card_memory.FRACTION, "nan"))

    return claim


def test_a_card_that_is_partly_in_use_gives_only_what_is_free(claimed, caplog):
    caplog.set_level(logging.INFO)
    assert 32 * claimed([(31.6, 32)]) == pytest.approx(31.6 - 0.64 - 1, abs=0.01)
    assert not caplog.text
    assert 32 * claimed([(29.6, 32)]) == pytest.approx(29.6 - 0.64 - 1, abs=0.01)
    assert "card 0 has 29.6 of 32.0 GiB free" in caplog.text
    assert 24 * claimed([(23.6, 24), (20, 24)]) == pytest.approx(20 - 0.48 - 1, abs=0.01)


def test_a_card_with_no_room_is_named_unless_the_stage_leaves_it_alone(claimed):
    with pytest.raises(SettingsError, match=r"card 0 has 1\.5 of 24\.0 GiB free; close .* or give --device cpu"):
        claimed([(1.5, 24)])
    with pytest.raises(SettingsError, match=r"card 1 has 0\.5 .* CUDA_VISIBLE_DEVICES"):
        claimed([(23, 24), (0.5, 24)])
    with pytest.raises(SettingsError, match=r"--memory-gib 4: .* needs 6 GiB"):
        claimed([(79, 80)], memory_gib=4, stages=4)
    assert claimed([(23, 24), (0.5, 24)], used=1) == claimed([(23, 24)])
    assert claimed([(0.5, 24), (23, 24)], gpus=[1], memory_gib=12) == claimed([(23, 24)], memory_gib=12)


def test_the_cpu_stays_beside_the_platform_that_a_user_names(monkeypatch, tmp_path):
    updates = {}
    config = types.SimpleNamespace(values={"jax_platforms": "cuda"}, update=updates.__setitem__)
    monkeypatch.setattr(machine, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setattr(machine, "use_compile_cache", lambda folder: None)
    machine.prepare_jax(HostSettings(cache_dir=tmp_path, device="gpu"))
    assert updates["jax_platforms"] == "cuda,cpu"


def test_memory_gib_bounds_all_that_the_hosts_stages_take(claimed):
    assert 80 * claimed([(79, 80)], memory_gib=40) + 1 == pytest.approx(40, abs=0.01)
    assert 2 * (80 * claimed([(79, 80)] * 2, memory_gib=40) + 1) == pytest.approx(40, abs=0.01)
    assert 4 * (80 * claimed([(79, 80)], memory_gib=40, stages=4) + 1) == pytest.approx(40, abs=0.01)
    assert claimed([(30, 80)], memory_gib=40) == claimed([(30, 80)])


def test_a_fraction_of_the_users_own_and_a_hidden_card_are_left_alone(claimed):
    assert claimed([(79, 80)], XLA_PYTHON_CLIENT_MEM_FRACTION="0.5") == 0.5
    assert np.isnan(claimed([(79, 80)], CUDA_VISIBLE_DEVICES=""))


def test_a_driver_that_pins_no_more_is_named(monkeypatch):
    stand_in = StandInDriver([(23, 24)], refuses=["cuMemHostRegister_v2"])
    monkeypatch.setattr(driver, "library", lambda: stand_in)
    with pytest.raises(MemoryError, match=r"would not pin 2 MiB of RAM: .* CUDA_ERROR_OUT_OF_MEMORY"):
        CudaBus().pin(np.zeros(2 << 20, np.uint8), types.SimpleNamespace(platform="gpu", local_hardware_id=0))
    assert (stand_in.retained, stand_in.current) == (0, [])


def emulated(model, cache_dir, **fields):
    return Stages(model, cache_dir, device="cuda-emulator", dtype="bfloat16", **{"buckets": (8,)} | fields)


def test_experts_that_cannot_be_pinned_stay_on_the_cpu(aligned, cache_dir, monkeypatch, caplog):
    def pin(self, block, device):
        if block.nbytes >= 64 << 20:
            raise MemoryError("no more")
        return block.ctypes.data

    monkeypatch.setattr(CudaBus, "pin", pin)
    stages = emulated(
        aligned("minimax"), cache_dir, buckets=(8,), decode_rows=4, rows=8, cpu_experts=1, streamed_prompt=2
    )
    assert "cannot be streamed (no more)" in caplog.text
    tokens = random_tokens(4)
    np.testing.assert_array_equal(stages.top(tokens, [4], streamed=4), stages.top(tokens, [4]))


def test_a_card_that_reads_ram_wrongly_is_found_out_at_the_start(aligned, cache_dir, monkeypatch, caplog):
    def start():
        return emulated(aligned("minimax"), cache_dir, decode_rows=4, rows=8, cpu_experts=1, streamed_prompt=2)

    elsewhere = np.zeros(64 << 20, np.uint8)
    with monkeypatch.context() as wrong:
        seen_at = RamExperts._seen_at
        wrong.setattr(
            RamExperts,
            "_seen_at",
            lambda self, array, device: elsewhere.ctypes.data if array.ndim > 1 else seen_at(self, array, device),
        )
        assert not any(stage.streams for stage in start().stages)
    assert "cannot be streamed (the card failed its check)" in caplog.text

    add_layer = ExpertServer.add_layer
    monkeypatch.setattr(ExpertServer, "add_layer", lambda *given: add_layer(*given[:-2], 0, given[-1]))
    with pytest.raises(ModelError, match="experts in RAM give wrong results"):
        start()


@pytest.mark.parametrize(
    ("fails", "lacks"),
    [
        (lambda overlap, graph: overlap and graph, "overlapped launches"),
        (lambda overlap, graph: graph, "CUDA graphs"),
        (lambda overlap, graph: overlap or graph, "CUDA graphs or overlapped launches"),
    ],
    ids=["overlap", "graph", "both"],
)
def test_a_graph_that_fails_when_it_runs_is_done_without(aligned, cache_dir, monkeypatch, caplog, fails, lacks):
    """As on a card, a program's first run is not captured, and its failure takes the cache with it."""

    def compile_for_a_card(devices, lowered, as_graph=True):
        program, runs = lowered.compile(), iter(range(10**6))
        is_faulty = fails("overlap = true" in lowered.as_text(), as_graph)

        def run(*arguments):
            results = program(*arguments)
            if next(runs) and is_faulty:
                raise jax.errors.JaxRuntimeError("INTERNAL: the graph could not be instantiated")
            return results

        return run

    def as_cards(self, devices, init=Devices.__init__):
        init(self, devices)
        self.are_cards = True

    tokens = random_tokens(5)
    expected = emulated(aligned("llama"), cache_dir).top(tokens, [5])
    monkeypatch.setattr(Devices, "__init__", as_cards)
    monkeypatch.setattr(Devices, "compile", compile_for_a_card)
    stages = emulated(aligned("llama"), cache_dir)
    assert caplog.messages[-1].endswith(f"could not be instantiated); going on without {lacks}")
    np.testing.assert_array_equal(stages.top(tokens, [5]), expected)


@pytest.mark.parametrize(
    ("capability", "lacks", "message"),
    [
        ("7.5", None, "need an NVIDIA card from Ampere on, and this is a Some Card"),
        ("8.9", "nvcc", "nvcc was not found; `pip install 'farstage[cuda]'` brings it"),
        ("8.9", "c++", "no other C++ compiler was found; install g++"),
    ],
)
def test_a_card_that_cannot_have_the_kernels_runs_the_reference(
    tmp_path, monkeypatch, caplog, capability, lacks, message
):
    found = {None: lambda name: name, "nvcc": lambda name: None, "c++": lambda name: name.endswith("nvcc") and name}
    monkeypatch.setattr("shutil.which", found[lacks])
    monkeypatch.delenv("CXX", raising=False)
    card = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="Some Card")
    workload = KernelWorkload([BF16], KvShape(2, 64), "bfloat16", group=2)
    assert KernelSelector("gpu", [card], tmp_path).select("bfloat16", lambda: workload).name == "reference"
    assert message in caplog.text


@pytest.mark.parametrize(
    ("cuda", "message"),
    [
        (None, "NVIDIA's driver was not found; install release 580 or later"),
        (12040, "NVIDIA's driver is for CUDA 12.4, and JAX needs 13"),
        (13000, "JAX's CUDA plugin is not installed"),
    ],
)
def test_a_card_that_jax_does_not_see_is_explained(tmp_path, monkeypatch, caplog, cuda, message):
    def load_driver(name):
        if cuda is None:
            raise OSError(name)
        return types.SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", cuda))

    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0" / "vendor").write_text("0x10de\n")
    (tmp_path / "0000:01:00.0" / "class").write_text("0x030200\n")
    monkeypatch.setattr(cards, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(ctypes, "CDLL", load_driver)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert find_devices("auto") == jax.devices("cpu")
    assert message in caplog.text
    with pytest.raises(SettingsError, match=f"--device gpu: this machine has an NVIDIA card, but {message}"):
        find_devices("gpu")
