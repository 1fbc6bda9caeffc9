"""Joins neighbouring plans into one custom call, so that a whole run of layers is one.

A launch can overlap only the one before it in the same call, and each call is a child graph with a gap on either side.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from models.kernels.cuda.call import Call, size_of
from models.kernels.cuda.plan import Launch, LaunchPlan, Pointer, Space, run_plan
from models.kernels.interface import Inputs, Outputs, State


def fused(compute: Callable[[], Outputs]) -> Outputs:
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    outputs: Outputs = _evaluate(traced, shapes, ())
    return outputs


def captured(
    new_call: Callable[[], Call], step: Callable[[Inputs], tuple[State, Outputs]], inputs: Inputs
) -> tuple[State, Outputs]:
    """`fused`, between two small calls that copy its inputs in and its outputs out.

    Those have new addresses in every step, and XLA records a graph's node again if any buffer of it has moved. It would
    also keep activations in the outputs' memory while that is idle. So the first call makes the outputs, blank.
    """
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(inputs)
    given = jax.tree.leaves(inputs)
    call = new_call()
    copies = [_copy(call, array, call.new(array.dtype, *array.shape)) for array in given]
    made = call.run(*copies, *(call.new(each.dtype, *each.shape) for each in jax.tree.leaves(shapes[1])), merges=False)

    state, outputs = _evaluate(traced, shapes, made[: len(given)])
    computed, structure = jax.tree.flatten(outputs)
    call = new_call()
    filled = [_copy(call, array, call.update(blank)) for array, blank in zip(computed, made[len(given) :], strict=True)]
    return state, jax.tree.unflatten(structure, call.run(*filled, merges=False))


def _copy(call: Call, source: jax.Array, target: Pointer) -> Pointer:
    call.launch("copy_words", source=source, target=target, words=size_of(source) // 4)
    return target


def _evaluate(traced: Any, shapes: Any, arguments: Sequence[jax.Array]) -> Any:
    jaxpr = traced.jaxpr
    merged = jaxpr.replace(eqns=_merged(jaxpr.eqns, _variables(jaxpr.outvars)))
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(traced.replace(jaxpr=merged))(*arguments))


def _merged(equations: Sequence[JaxprEqn], outputs: Collection[Var]) -> list[JaxprEqn]:
    """XLA's own operations move ahead of the open group of plans, or behind it if they read its results."""
    equations = _without_dead(equations, outputs)
    last_uses = {var: index for index, equation in enumerate(equations) for var in _variables(equation.invars)}
    last_uses |= dict.fromkeys(outputs, len(equations))
    ordered: list[JaxprEqn] = []
    group: list[JaxprEqn] = []
    behind: list[JaxprEqn] = []
    from_group: set[Var] = set()
    from_behind: set[Var] = set()
    read_behind: set[Var] = set()

    def close(now: int) -> None:
        if group:
            ordered.append(_joined(group, {var for var in from_group if last_uses.get(var, -1) >= now} | read_behind))
        ordered.extend(behind)
        for collection in group, behind, from_group, from_behind, read_behind:
            collection.clear()

    for index, equation in enumerate(equations):
        reads = _variables(equation.invars)
        plan = equation.params["plan"] if equation.primitive is run_plan else None
        updated = {equation.invars[operand] for operand, _ in plan.aliases} if plan else set()
        # If an array's old value is read again, XLA must copy it, and can do that only between calls.
        if plan and plan.merges and all(last_uses[var] == index for var in updated):
            if reads & from_behind or updated & read_behind:
                close(index)
            group.append(equation)
            from_group.update(equation.outvars)
        elif reads & from_group or reads & from_behind:
            behind.append(equation)
            from_behind.update(equation.outvars)
            read_behind.update(reads)
        else:
            ordered.append(equation)
    close(len(equations))
    return ordered


def _without_dead(equations: Sequence[JaxprEqn], outputs: Collection[Var]) -> list[JaxprEqn]:
    """XLA drops a call whose results nobody reads, and could not drop part of one."""
    needed = set(outputs)
    kept = []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed |= _variables(equation.invars)
    return kept[::-1]


def _joined(group: Sequence[JaxprEqn], read_later: Collection[Var]) -> JaxprEqn:
    """What one plan hands to another becomes scratch, unless it is also read later."""
    origins: dict[Any, Any] = {}  # Of each array that was updated in place, its first version.
    for equation in group:
        for operand, result in equation.params["plan"].aliases:
            origins[equation.outvars[result]] = origins.get(equation.invars[operand], equation.invars[operand])
    newest = {first: var for var, first in origins.items()}

    operands: list[Any] = []
    results: list[Any] = []
    scratch: list[int] = []
    aliases: list[tuple[int, int]] = []
    pointers: dict[int, Pointer] = {}  # By the id of a first version, since literals cannot be hashed.

    def pointer_to(atom: Any, *, is_operand: bool) -> Pointer:
        first = origins.get(atom, atom) if isinstance(atom, Var) else atom
        if id(first) in pointers:
            return pointers[id(first)]
        last = newest.get(first, first) if isinstance(first, Var) else first
        if is_operand:
            pointer = _add(operands, first, Space.OPERAND)
            if last is not first:
                aliases.append((pointer.buffer, len(results)))
                pointer = _add(results, last, Space.RESULT)
        elif last in read_later:
            pointer = _add(results, last, Space.RESULT)
        else:
            pointer = _add(scratch, size_of(first.aval), Space.SCRATCH)
        pointers[id(first)] = pointer
        return pointer

    launches: list[Launch] = []
    for equation in group:
        plan: LaunchPlan = equation.params["plan"]
        places = {(Space.OPERAND, n): pointer_to(atom, is_operand=True) for n, atom in enumerate(equation.invars)}
        places |= {(Space.RESULT, n): pointer_to(var, is_operand=False) for n, var in enumerate(equation.outvars)}
        places |= {(Space.SCRATCH, n): _add(scratch, size, Space.SCRATCH) for n, size in enumerate(plan.scratch)}
        launches += [launch.moved(places) for launch in plan.launches]
    whole = dataclasses.replace(
        plan,
        launches=tuple(launches),
        results=tuple(jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in results),
        scratch=tuple(scratch),
        aliases=tuple(aliases),
    )
    return group[0].replace(invars=operands, outvars=results, params={"plan": whole})


def _add(buffers: list[Any], buffer: Any, space: Space) -> Pointer:
    buffers.append(buffer)
    return Pointer(space, len(buffers) - 1)


def _variables(atoms: Sequence[Any]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}
