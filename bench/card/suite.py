"""The order of the work, with what matters most first."""

import dataclasses
import functools
import gc
import importlib.metadata
import platform

import jax

from bench.card import checks, sweep
from bench.card.layers import CardLayers
from bench.card.offload import SmallExperts
from bench.card.report import Report
from bench.card.scale import FLASH, FULL, MINIATURE, MINIMAX, Shape
from engine import __version__
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.hardware import speed
from engine.stage.hardware.machine import Machine
from engine.planner.sharing import touched_evenly
from models.families import parse_config
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.offload import RamExperts
from models.kernels.build import BuildError
from models.kernels.cases import Case
from models.kernels.checks import TOLERANCE, disagreement
from models.kernels.cuda.setup import built_kernels
from models.kernels.select import EMULATOR, bus_of
from models.quant.formats import FORMATS


class Suite:
    def __init__(self, settings: HostSettings, report: Report) -> None:
        self._report = report
        versions = {"farstage": __version__, "python": platform.python_version()}
        report.add("versions", versions | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")})
        scale = MINIATURE if settings.device == EMULATOR else FULL
        try:
            self._machine = Machine(settings)
            self._device = self._machine.local[0]
            self._kernels, _ = built_kernels([self._device], [FORMATS[name] for name in (*scale.main_formats, *scale.other_formats, "BF16", "Q6_K")], self._machine.cache_dir)
        except (BuildError, SettingsError) as error:
            report.fail("starting", error)  # The file is what its owner sends us.
            raise SettingsError(str(error)) from None
        is_emulated = self._machine.platform == EMULATOR
        self._scale = MINIATURE if is_emulated else FULL
        self._bandwidth = self._machine.capabilities.bandwidth
        self._matrix_rate = speed.matrix_rate(self._device)
        device = {
            "kind": EMULATOR if is_emulated else self._device.device_kind,
            "platform_version": self._device.client.platform_version,
            "memory_gib": self._machine.memory / 2**30,
            "bandwidth_gbs": self._bandwidth / 1e9,
            "ram_gbs": self._machine.capabilities.ram_bandwidth / 1e9,
            "copy_gbs": self._machine.capabilities.copy_bandwidth / 1e9,
            "matrix_tflops": self._matrix_rate / 1e12,
        }
        report.add("device", device)
        report.add("tuning", dataclasses.asdict(self._kernels.tuning))

    def run(self) -> None:
        scale = self._scale
        attempt = self._report.attempt
        with jax.default_device(self._device):
            for name, case in checks.reference_cases(scale.main_formats + scale.other_formats):
                attempt(name, functools.partial(self._check, name, case))
            for form in scale.main_formats:
                attempt(f"{MINIMAX} in {form}", functools.partial(self._layers, MINIMAX, form, thorough=True))
            attempt(f"serving {FLASH}", self._serve)
            attempt("a loop", self._check_loop)
            for model in sorted(scale.models.keys() - {MINIMAX}):
                form = scale.main_formats[0]
                attempt(f"{model} in {form}", functools.partial(self._layers, model, form, thorough=True))
            attempt("the sweep", self._sweep)
            for form in scale.other_formats:
                attempt(f"{MINIMAX} in {form}", functools.partial(self._layers, MINIMAX, form, thorough=False))

    def _check(self, name: str, case: Case) -> None:
        error = disagreement(case, self._kernels)
        self._report.add("reference", {"check": name, "error": error, "passed": error < TOLERANCE})

    def _check_loop(self) -> None:
        passed = checks.is_same_in_a_loop(self._kernels, self._machine.devices(1))
        self._report.add("same_bits", {"check": "a loop", "passed": passed})

    def _layers(self, model: str, form: str, *, thorough: bool) -> None:
        scale = self._scale
        layers = self._load(model, form)
        which = {"model": model, "format": form, "experts": layers.config.routing[1]}
        if thorough:
            self._report.add("same_bits", which | {"passed": checks.is_same_in_any_window(layers, scale.prompt_rows)})
        windows = *(scale.decode_rows if thorough else scale.decode_rows[:2]), scale.prompt_rows
        for context in (scale.short_context, scale.long_context) if thorough else (scale.short_context,):
            for rows in windows:
                shape = Shape(rows, context)
                seconds = layers.seconds(shape)
                shares = {
                    "of_bandwidth": layers.bytes_read(shape) / seconds / self._bandwidth,
                    "of_matrix_rate": layers.operations(shape) / seconds / self._matrix_rate,
                }
                self._report.add("layer", which | shape._asdict() | {"microseconds": 1e6 * seconds} | shares)

    def _check_offload(self, form: str) -> None:
        small = SmallExperts(self._kernels, self._cpu(), self._machine.devices(1), FORMATS[form], hidden=256, top_k=2, rows=12)
        agreed = small.agrees()
        self._report.add("same_bits", {"check": f"experts in RAM in {form}", **agreed, "passed": all(agreed.values())})

    def _time_offload(self) -> None:
        scale = self._scale
        machine = self._machine
        own = machine.capabilities
        form = scale.main_formats[0]
        config = parse_config(dict(scale.models[MINIMAX]), MINIMAX)
        top_k = config.routing[0]
        small = SmallExperts(
            self._kernels, self._cpu(), machine.devices(1), FORMATS[form], hidden=config.hidden_size, top_k=top_k, rows=1
        )
        hand_over = small.hand_over_seconds(scale.depth * scale.passes**2, scale.repeats)
        self._report.add("in_ram", {"what": "a hand-over", "microseconds": 1e6 * hand_over})
        del small

        gc.collect()
        offload = RamExperts(self._cpu(), top_k, bus_of(self._kernels), scale.streamed_rows[-1], streams=True)
        memory = min(own.ram // 2, scale.depth * machine.memory // 2)
        layers = CardLayers(scale.models[MINIMAX], form, self._kernels, machine.devices(1), memory, scale, offload)
        which = {"model": MINIMAX, "format": form, "experts": layers.config.routing[1]}
        for rows in *scale.decode_rows[:2], *scale.streamed_rows:
            seconds = layers.seconds(Shape(rows, scale.short_context))
            if rows in scale.streamed_rows:
                share = {"of_copy_bandwidth": layers.size.experts / seconds / own.copy_bandwidth}
            else:
                read = touched_evenly(layers.config.routing, rows) * layers.size.experts
                share = {"of_ram_bandwidth": read / seconds / own.ram_bandwidth}
            self._report.add("in_ram", {"what": "a layer", **which, "rows": rows, "microseconds": 1e6 * seconds} | share)

    def _cpu(self) -> CpuKernels:
        if not self._machine.library:
            raise BuildError("the CPU kernels could not be built")
        return CpuKernels(self._machine.library, "bfloat16")

    def _sweep(self) -> None:
        form = self._scale.main_formats[0]
        layers = self._load(MINIMAX, form)
        for choice, value, shape in sweep.variants(self._scale):
            tuning = dataclasses.replace(self._kernels.tuning, **{choice: value})  # type: ignore[arg-type]
            speed_up = layers.seconds(shape) / layers.seconds(shape, dataclasses.replace(self._kernels, tuning=tuning))
            which = {"format": form, "choice": choice, "value": value}
            self._report.add("sweep", which | shape._asdict() | {"speed_up": speed_up})

    def _serve(self) -> None:
        from bench.card.serving import serve_and_measure  # Nothing else needs the web stack.

        gc.collect()
        machine = self._machine
        measured = serve_and_measure(self._scale.models[FLASH], machine.settings, machine.memory, self._scale)
        self._report.add("serving", {"model": FLASH, **measured, "passed": measured["speculative_equals_plain"]})

    def _load(self, model: str, form: str) -> CardLayers:
        gc.collect()  # The last weights must leave the card first.
        machine = self._machine
        return CardLayers(
            self._scale.models[model], form, self._kernels, machine.devices(1), machine.memory, self._scale
        )
