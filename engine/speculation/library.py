"""The functions of `csrc/bindings.cc`, and the structs that they take."""

import ctypes
import struct
from array import array
from collections.abc import Iterable
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_void_p
from pathlib import Path
from typing import Any

from engine.speculation.cost_model import WindowLoad

HANDLE = c_void_p
PACKED = c_char_p  # An array that Python has packed into bytes.
OUT = c_void_p
CONSTRAIN = ctypes.CFUNCTYPE(c_int, c_int, POINTER(c_int), c_int, POINTER(c_char_p))


class TreeSettingsStruct(Structure):
    _fields_ = [(name, c_int) for name in ("window", "ngram_size", "ngram_min_match", "recycles", "model_source")]


LOAD = struct.Struct("iqdq")
COUNT = struct.Struct("i")
GUESS = struct.Struct("4i")

# Its id, its parent's id, its token, and its source's place in `Source`.
Guess = tuple[int, int, int, int]

# Each function's result and arguments. These are quick, and keep the GIL.
QUICK: dict[str, tuple[Any, ...]] = {
    "index_new": (HANDLE, c_int),
    "index_size": (c_int, HANDLE),
    "index_free": (None, HANDLE),
    "index_next_tokens": (c_int, HANDLE, PACKED, c_int, OUT),
    "memory_new": (HANDLE,),
    "memory_free": (None, HANDLE),
    "memory_size": (c_int, HANDLE),
    "memory_recycle": (None, HANDLE, PACKED, PACKED, PACKED, c_int),
    "tree_new": (HANDLE, HANDLE, POINTER(TreeSettingsStruct), CONSTRAIN, c_int, c_int, c_int),
    "tree_free": (None, HANDLE),
    "tree_remember": (None, HANDLE),
    "tree_acceptance_rate": (c_double, HANDLE),
    "tree_attach": (None, HANDLE, c_int, HANDLE, PACKED, c_int),
    "tree_commit": (c_int, HANDLE, PACKED, c_int, OUT),
    "tree_mark_sent": (None, HANDLE, PACKED, c_int, c_double),
    "tree_add_nodes": (None, HANDLE, PACKED, PACKED, PACKED, c_int),
    "tree_add_tree": (None, HANDLE, PACKED, PACKED, PACKED, c_int),
    "tree_settled": (c_int, HANDLE, PACKED, c_int, OUT),
    "tree_chain": (None, HANDLE, c_int, PACKED, OUT),
    "tree_path": (None, HANDLE, c_int, OUT),
    "tree_questions": (c_int, HANDLE, c_int, c_double, OUT, OUT),
    "tree_chain_question": (c_int, HANDLE),
    "tree_root_is_open": (c_int, HANDLE),
    "select_guesses": (c_int, PACKED, c_int, PACKED, PACKED, OUT),
}
# These may take milliseconds, and let other threads run.
SLOW: dict[str, tuple[Any, ...]] = {
    "index_copy": (HANDLE, HANDLE),
    "index_extend": (None, HANDLE, PACKED, c_int),
}


class SpeculationLibrary:
    """Has each function as an attribute."""

    def __init__(self, path: Path) -> None:
        for binary, signatures in (ctypes.PyDLL(str(path)), QUICK), (ctypes.CDLL(str(path)), SLOW):
            for name, (result, *arguments) in signatures.items():
                function = getattr(binary, name)
                function.restype = result
                function.argtypes = arguments
                setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # Defining this tells the type checker that attributes are dynamic.


class OutputBuffer:
    """An array for the library to write."""

    def __init__(self, typecode: str, size: int) -> None:
        self._values = array(typecode, [0]) * size
        self._bytes = memoryview(self._values).cast("B")
        self.address = self._values.buffer_info()[0]

    def first(self, count: int) -> list[Any]:
        return self._values[:count].tolist()

    def read_guesses(self, lists: int) -> tuple[list[list[Guess]], WindowLoad]:
        """As `GuessWriter` in the C++ writes them."""
        data = self._bytes
        start = LOAD.size
        guesses = []
        for _ in range(lists):
            (count,) = COUNT.unpack_from(data, start)
            start += COUNT.size
            guesses.append(list(GUESS.iter_unpack(data[start : start + count * GUESS.size])))
            start += count * GUESS.size
        return guesses, WindowLoad(*LOAD.unpack_from(data))


def pack_integers(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()


def pack_floats(values: Iterable[float]) -> bytes:
    return array("f", values).tobytes()
