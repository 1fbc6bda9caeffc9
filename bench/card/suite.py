"""The order of the work, with what matters most first."""

import contextlib
import dataclasses
import functools
import gc
import importlib.metadata
import platform
from typing import Any

import jax

from bench.card import checks, offload, sweep
from bench.card.desktop import Desktop
from bench.card.layers import CardLayers
from bench.card.report import Report
from bench.card.scale import FLASH, FULL, MINIATURE, MINIMAX, Shape
from engine import __version__
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from engine.stage.hardware import speed
from engine.stage.hardware.machine import Machine
from models.kernels.cases import Case
from models.kernels.checks import TOLERANCE, disagreement
from models.kernels.compilers import BuildError
from models.kernels.cuda import driver
from models.kernels.cuda.library import plans_run
from models.kernels.cuda.setup import built_kernels
from models.kernels.select import EMULATOR
from models.quant.formats import BF16, FORMATS


class Suite:
    def __init__(self, settings: HostSettings, report: Report) -> None:
        self._report = report
        versions = {"farstage": __version__, "python": platform.python_version()}
        report.add("versions", versions | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")})
        is_emulated = settings.device == EMULATOR
        self._scale = scale = MINIATURE if is_emulated else FULL
        self._desktop: Desktop | None = None
        with contextlib.suppress(OSError, driver.DriverError):  # `Machine` says why there is no card.
            self._desktop = None if is_emulated else Desktop()
        formats = [BF16, *(FORMATS[name] for name in (*scale.main_formats, *scale.other_formats))]
        try:
            self._machine = Machine(settings)
            self._device = self._machine.local[0]
            self._kernels, self._library = built_kernels([self._device], formats, self._machine.cache_dir)
        except (BuildError, SettingsError) as error:
            report.fail("starting", error)  # The file is what its owner sends us.
            raise SettingsError(str(error)) from None
        own = self._machine.capabilities
        self._bandwidth = own.bandwidth
        self._matrix_rate = speed.matrix_rate(self._device)
        device = {
            "kind": EMULATOR if is_emulated else self._device.device_kind,
            "count": len(self._machine.local),
            "platform_version": self._device.client.platform_version,
            "memory_gib": self._machine.memory / 2**30,
            "bandwidth_gbs": self._bandwidth / 1e9,
            "matrix_tflops": self._matrix_rate / 1e12,
            "ram_gbs": own.ram_bandwidth / 1e9,
            "copy_gbs": own.copy_bandwidth / 1e9,
        }
        report.add("device", device)
        report.add("tuning", dataclasses.asdict(self._kernels.tuning))

    def run(self) -> None:
        with jax.default_device(self._device):
            for what, work in self.parts().items():
                self._report.attempt(what, work)
                gc.collect()  # Its weights must leave the card before the next part's come.

    def parts(self) -> dict[str, Any]:
        scale = self._scale
        first = scale.main_formats[0]
        layers = functools.partial(functools.partial, self._layers)
        serving = functools.partial(functools.partial, self._serve_briefly)
        cases = checks.reference_cases(scale.main_formats + scale.other_formats)
        parts: dict[str, Any] = {name: functools.partial(self._check, name, case) for name, case in cases}
        parts["a loop"] = self._check_loop
        parts |= {f"{form} in RAM": functools.partial(self._check_offload, form) for form in scale.main_formats}
        parts |= {f"{MINIMAX} in {form}": layers(MINIMAX, form, thorough=True) for form in scale.main_formats}
        parts[f"serving {FLASH}"] = self._serve
        parts["timing experts in RAM"] = self._time_offload
        parts["serving with a head"] = serving("a head", head=True)
        parts["serving with experts in RAM"] = serving("experts in RAM", cpu_experts=2)
        if (cards := len(self._machine.local)) > 1:
            count = 4 if cards >= 4 else 2  # Flash has 20 heads.
            parts["serving on several cards"] = serving(f"a head on {count} cards", head=True, tensor_parallel=count)
        for model in sorted(scale.models.keys() - {MINIMAX}):
            parts[f"{model} in {first}"] = layers(model, first, thorough=True)
        parts["the sweep"] = self._sweep
        return parts | {f"{MINIMAX} in {form}": layers(MINIMAX, form, thorough=False) for form in scale.other_formats}

    def _check(self, name: str, case: Case) -> None:
        error = disagreement(case, self._kernels)
        self._report.add("reference", {"check": name, "error": error, "passed": error < TOLERANCE})

    def _check_loop(self) -> None:
        passed = checks.is_same_in_a_loop(self._kernels, self._machine.devices(1))
        self._report.add("same_bits", {"check": "a loop", "passed": passed})

    def _check_offload(self, form: str) -> None:
        agreed = offload.agreement(self._machine, self._kernels, FORMATS[form])
        self._report.add("same_bits", {"check": f"experts in RAM in {form}", **agreed, "passed": all(agreed.values())})

    def _time_offload(self) -> None:
        for entry in offload.timings(self._machine, self._kernels, self._scale):
            self._report.add("in_ram", entry)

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

    def _sweep(self) -> None:
        form = self._scale.main_formats[0]
        layers = self._load(MINIMAX, form)
        for choice, value, shape in sweep.variants(self._scale):
            tuning = dataclasses.replace(self._kernels.tuning, **{choice: value})  # type: ignore[arg-type]
            speed_up = layers.seconds(shape) / layers.seconds(shape, dataclasses.replace(self._kernels, tuning=tuning))
            which = {"format": form, "choice": choice, "value": value}
            self._report.add("sweep", which | shape._asdict() | {"speed_up": speed_up})

    def _serve(self) -> None:
        from bench.card.serving import served  # Nothing else needs the web stack.

        with served(self._machine, self._scale) as server:
            measured = server.measure(lambda: plans_run(self._library))
            self._add_serving(measured)
            if self._desktop:
                self._report.add("memory", self._desktop.entry(self._device))

    def _serve_briefly(self, name: str, **changes: Any) -> None:
        from bench.card.serving import served

        with served(self._machine, self._scale, layers=self._scale.depth, **changes) as server:
            self._add_serving({"with": name, **server.check()})

    def _add_serving(self, entry: dict[str, Any]) -> None:
        is_exact = entry["speculative_equals_plain"] or entry["devices"] > 1  # NCCL's order of sums is not ours.
        self._report.add("serving", {"model": FLASH, **entry, "passed": is_exact and not entry["warnings"]})

    def _load(self, model: str, form: str) -> CardLayers:
        machine = self._machine
        return CardLayers(
            self._scale.models[model], form, self._kernels, machine.devices(1), machine.memory, self._scale
        )
