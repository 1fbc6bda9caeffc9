"""Reads `mask_embedding.pt`: the vector that some block heads use for their mask token, as `torch.save` wrote it.

The file is a zip of raw storages and a pickle that describes them. The pickle is never loaded. Its instructions are
only followed as far as they build plain data, and a call becomes a record of what it would have called.
"""

import io
import math
import pickletools
import zipfile
import zlib
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from models.errors import ModelError

MASK_FILE = "mask_embedding.pt"
LARGEST_PICKLE = 1 << 16
STORAGES: dict[str, Any] = {
    "torch FloatStorage": np.float32,
    "torch HalfStorage": np.float16,
    "torch BFloat16Storage": ml_dtypes.bfloat16,
}
LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "GLOBAL", "NONE"}
CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Call(NamedTuple):
    function: str
    arguments: tuple[Any, ...]


def read_mask_embedding(data: bytes, origin: str, size: int, mask_token: int) -> np.ndarray:
    """The file holds one tensor, alone or as a dict's `embedding`."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            (described,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(described) as file:
                saved = _plain_data(file.read(LARGEST_PICKLE))
            if isinstance(saved, dict) and saved.get("mask_token_id", mask_token) != mask_token:
                raise ModelError(f"{origin} is for another mask_token_id than the config's, which is {mask_token}")
            tensor = saved["embedding"] if isinstance(saved, dict) else saved
            return _values(archive, described.removesuffix(".pkl"), tensor, size, origin)
    except ModelError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"{origin} is damaged, or is not one float tensor that torch.save wrote ({error})") from None


def _values(archive: zipfile.ZipFile, folder: str, tensor: object, size: int, origin: str) -> np.ndarray:
    if isinstance(tensor, Call) and tensor.function == "torch._utils _rebuild_parameter":
        tensor = tensor.arguments[0]
    if not isinstance(tensor, Call) or tensor.function != "torch._utils _rebuild_tensor_v2":
        raise ValueError("it holds something else")
    (_, storage, key, *_), offset, shape, strides, *_ = tensor.arguments
    if not all(isinstance(name, str) for name in (storage, key)) or any(
        not isinstance(number, int) for number in (offset, *shape, *strides)
    ):
        raise ValueError("its tensor is not described by names and numbers")
    if math.prod(shape) != size or shape[-1] != size or strides[-1] != 1:
        raise ModelError(f"{origin} has shape {list(shape)}, and the config implies one run of {size} values")
    dtype = np.dtype(STORAGES[storage])
    with archive.open(f"{folder}/{key}") as file:
        file.seek(offset * dtype.itemsize)
        return np.frombuffer(file.read(size * dtype.itemsize), dtype, size).astype(np.float32)


def _plain_data(pickled: bytes) -> Any:
    """Knows the instructions of protocol 2 that dicts, tuples and tensors need. A global stays its name."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> tuple[Any, ...]:
        taken = tuple(stack[start:])
        del stack[start:]
        return taken

    for instruction, argument, _ in pickletools.genops(pickled):
        match name := instruction.name:
            case _ if name in LITERALS or name in CONSTANTS:
                stack.append(CONSTANTS.get(name, argument))
            case "EMPTY_DICT":
                stack.append({})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(pop_from(marks.pop() if name == "TUPLE" else -int(name[-1])))
            case "SETITEM" | "SETITEMS":
                items = pop_from(marks.pop() if name == "SETITEMS" else -2)
                pairs = zip(items[::2], items[1::2], strict=True)
                dict.update(stack[-1], {key: value for key, value in pairs if isinstance(key, str)})
            case "REDUCE":
                stack.append(Call(*pop_from(-2)))
            case "BINPUT":
                memo[argument] = stack[-1]
            case "BINGET":
                stack.append(memo[argument])
            case "PROTO" | "BINPERSID" | "STOP":  # A storage stays the tuple that names it.
                pass
            case _:
                raise ValueError(f"its pickle uses {name}")
    return stack.pop()
