"""What a checkpoint holds, going by its config and the names in its index."""

import dataclasses
import functools
from collections.abc import Callable

from models.checkpoint.modules import Modules
from models.checkpoint.quantization_config import FP8_BY_ROW, Int4, Scheme
from models.checkpoint.safetensors import Safetensors
from models.checkpoint.stacked import PARAMETERS, pattern_of, spellings_of
from models.quant.formats import BF16, F16, F32, FORMATS, INT4, INT4_BF16, NVFP4, WORD, Format
from models.quant.policy import Shape


@dataclasses.dataclass(frozen=True)
class Assumed:
    """A catalogue in which the layers' matrices have one format, and all else is floats."""

    layers: Format
    floats: Format = BF16

    def has(self, name: str) -> bool:
        return False

    def format(self, name: str, shape: Shape) -> Format:
        if len(shape) < 2 or shape[1] % WORD:
            return self.floats
        form = self._format_of(name)
        if form.kind == "fp8" or form.zeros or form.by_row:
            return form.cut(shape[1])
        return FORMATS["Q8_0"] if shape[1] % (form.block or 1) else form

    def _format_of(self, name: str) -> Format:
        return self.layers if _is_in_layer(name) else self.floats


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declared(Assumed):
    """A quantised checkpoint's, in which each module may have its own format."""

    format_of_module: Callable[[str], Format | None]  # None for floats.

    def _format_of(self, name: str) -> Format:
        """A layer's experts have one format, so the first stands for all."""
        return self.format_of_module(pattern_of(name).replace("{}", "0").removesuffix(".weight")) or self.floats


def assume(scheme: Scheme | None, store: Safetensors, dtype: str) -> Assumed:
    """`dtype` is that of the tensors that are not quantised."""
    floats = {"bfloat16": BF16, "float16": F16}.get(dtype, F32)
    if scheme is None:
        return Assumed(floats, floats)

    def is_among(module: str, modules: Modules) -> bool:
        return any(name in modules for name in spellings_of(module, store.depth))

    @functools.cache
    def format_of_module(module: str) -> Format | None:
        suffixes = _suffixes_of(module, store)
        if not suffixes and (is_among(module, scheme.unquantised) or not _is_in_layer(module)):
            return None
        if suffixes == {"weight"}:
            return None
        if isinstance(scheme, Int4):
            return dataclasses.replace(INT4 if floats == F16 else INT4_BF16, block=scheme.group)
        named = [form for modules, form in scheme.formats if is_among(module, modules)]
        if not suffixes:
            return next(iter(named), None)
        if suffixes & {"weight_packed", "weight_scale_2"}:
            return NVFP4
        declared = [*named, *(form for _, form in scheme.formats)]
        return next((form for form in declared if form.kind == "fp8"), FP8_BY_ROW)

    return Declared(floats, floats, format_of_module=format_of_module)


def _is_in_layer(name: str) -> bool:
    return name.startswith("model.layers.") and not any(part in name for part in ("eh_proj", *PARAMETERS))


def _suffixes_of(module: str, store: Safetensors) -> set[str]:
    """Those that tell its format, of the tensors that the checkpoint lists for it. A config alone lists none."""
    telling = "weight", "qweight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2"
    return {suffix for suffix in telling if store.has_list and store.lists(f"{module}.{suffix}")}
