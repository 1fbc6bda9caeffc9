"""A *plan* is the launches of one XLA custom call. This writes it as the text that `csrc/plan.h` reads."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

ALIGNMENT = 256


class Space(enum.IntEnum):
    OPERAND = 0
    RESULT = 1
    SCRATCH = 2


class Pointer(NamedTuple):
    """A place in one of a call's buffers."""

    space: Space
    buffer: int
    offset: int = 0  # In bytes.

    def plus(self, offset: int) -> "Pointer":
        return self._replace(offset=self.offset + offset)


class Launch(NamedTuple):
    kernel: str
    arguments: tuple[tuple[str, Pointer | int | float], ...]
    # If not empty, the launch only fills its one scratch buffer from operands. It runs on a side stream, as soon as the
    # last buffer that had this place is done with.
    prefetches_into: str = ""

    @property
    def scratch(self) -> list[int]:
        pointers = (value for _, value in self.arguments if isinstance(value, Pointer))
        return [pointer.buffer for pointer in pointers if pointer.space == Space.SCRATCH]

    def moved(self, buffers: Mapping[tuple[Space, int], Pointer]) -> "Launch":
        def move(value: Pointer | int | float) -> Pointer | int | float:
            return buffers[value.space, value.buffer].plus(value.offset) if isinstance(value, Pointer) else value

        return self._replace(arguments=tuple((name, move(value)) for name, value in self.arguments))


@dataclasses.dataclass(frozen=True, repr=False)
class LaunchPlan:
    target: str  # The handler's name in XLA.
    overlap: bool
    launches: tuple[Launch, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    scratch: tuple[int, ...]  # The bytes of each buffer that only its own launches use.
    aliases: tuple[tuple[int, int], ...]  # An operand, and the result that updates it in place.
    merges: bool = True  # Whether `fusion.py` may join it to its neighbours.


def custom_call(*operands: Any, plan: LaunchPlan) -> Sequence[jax.Array]:
    """XLA owns every buffer, scratch included, so that nothing is allocated while a graph is captured."""
    launches = _with_prefetches_early(plan.launches)
    offsets = _place_scratch(launches, plan.scratch)
    size = max((offset + plan.scratch[buffer] for buffer, offset in offsets.items()), default=0)
    arena = [jax.ShapeDtypeStruct((-(-size // 4),), np.uint32)] if size else []
    text = "\n".join(_lines(plan, launches, offsets, len(operands)))
    target = jax.ffi.ffi_call(plan.target, [*plan.results, *arena], input_output_aliases=dict(plan.aliases))
    return target(*operands, plan=text, overlap=plan.overlap)[: len(plan.results)]


run_plan = Primitive("run_plan")
run_plan.multiple_results = True
run_plan.def_impl(custom_call)
run_plan.def_abstract_eval(lambda *_, plan: [jax.core.ShapedArray(each.shape, each.dtype) for each in plan.results])
mlir.register_lowering(run_plan, mlir.lower_fun(custom_call, multiple_results=True))


def _with_prefetches_early(launches: Sequence[Launch]) -> list[Launch]:
    ordered: list[Launch] = []
    holders: dict[str, int] = {}  # The buffer that each place has now.
    for launch in launches:
        at = len(ordered)
        if place := launch.prefetches_into:
            while at and not ordered[at - 1].prefetches_into and holders.get(place) not in ordered[at - 1].scratch:
                at -= 1
            (holders[place],) = launch.scratch
        ordered.insert(at, launch)
    return ordered


def _place_scratch(launches: Sequence[Launch], sizes: Sequence[int]) -> dict[int, int]:
    """Each buffer's offset in the arena, in the order of their first use. Those never in use together may overlap."""
    padded = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    places = {launch.scratch[0]: launch.prefetches_into for launch in launches if launch.prefetches_into}
    place_sizes = dict.fromkeys(places.values(), 0)
    for buffer, place in places.items():
        place_sizes[place] = max(place_sizes[place], padded[buffer])
    *starts, floor = itertools.accumulate(place_sizes.values(), initial=0)
    place_offsets = dict(zip(place_sizes, starts, strict=True))

    last_uses = {buffer: index for index, launch in enumerate(launches) for buffer in launch.scratch}
    offsets: dict[int, int] = {}
    in_use: list[int] = []
    for index, launch in enumerate(launches):
        for buffer in launch.scratch:
            if buffer in places:
                offsets[buffer] = place_offsets[places[buffer]]
            elif buffer not in offsets:
                offset = floor
                for other in sorted(in_use, key=offsets.__getitem__):
                    if offset + padded[buffer] <= offsets[other]:
                        break
                    offset = offsets[other] + padded[other]
                offsets[buffer] = offset
                in_use.append(buffer)
        in_use = [buffer for buffer in in_use if last_uses[buffer] > index]
    return offsets


def _lines(plan: LaunchPlan, launches: Sequence[Launch], offsets: Mapping[int, int], operands: int) -> Iterator[str]:
    arena = operands + len(plan.results)
    numbers: dict[int, int] = {}  # Of the scratch buffers declared so far.
    side_launches = itertools.count()
    unjoined: dict[int, int] = {}  # By buffer, the launch on the side stream that fills it.

    def spelled(value: Pointer | int | float) -> str:
        if not isinstance(value, Pointer):
            return str(int(value)) if isinstance(value, int) else repr(float(value))
        number = numbers[value.buffer] if value.space == Space.SCRATCH else value.space * operands + value.buffer
        return f"{number}+{value.offset}"

    for launch in launches:
        for buffer in launch.scratch:
            if buffer not in numbers:
                numbers[buffer] = arena + 1 + len(numbers)
                yield f"scratch at={arena}+{offsets[buffer]} size={plan.scratch[buffer]}"
            elif buffer in unjoined:
                yield f"join side_launch={unjoined.pop(buffer)}"
        if launch.prefetches_into:
            unjoined[launch.scratch[0]] = next(side_launches)
            yield "fork"
        yield " ".join([launch.kernel, *(f"{name}={spelled(value)}" for name, value in launch.arguments)])
