"""The emulator catches what would be silent, or only sometimes wrong, on a card."""

from pathlib import Path

import jax
import numpy as np
import pytest

from models.kernels.cuda.call import Call
from models.kernels.cuda.library import emulator_builder, register

VALUES = np.arange(64, dtype=np.float32)


@pytest.fixture(scope="module")
def reverse(tmp_path_factory):
    library = emulator_builder(tmp_path_factory.mktemp("faulty"))(Path(__file__).with_name("faulty.cu"), (), "faults")
    target = register(library, "cpu")

    def run(kernel, **more):
        call = Call(target, overlap=False)
        y = call.new(np.float32, 64)
        call.launch("sound", x=VALUES, y=y)
        call.launch(kernel, x=VALUES, y=y, **more)
        return np.asarray(call.run(y)[0])

    return run


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("unwritten", "a read of unwritten shared memory, in thread 23"),
        ("out_of_bounds", "an access out of bounds, in thread 63"),
        ("missed_barrier", "not every thread reached a barrier"),
        ("other_barrier", "threads wait at different barriers"),
        ("race", "a race with another thread's"),
        ("early_write", "an access to a result before await_inputs"),
        ("stale_read", "a read of the last launch's result before await_inputs"),
        ("no_wait", "no thread called await_inputs"),
        ("absent", "there is no such kernel"),
    ],
)
def test_a_fault_is_named_and_the_next_launch_is_unharmed(reverse, kernel, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{kernel}: {message}"):
        reverse(kernel)
    np.testing.assert_array_equal(reverse("sound"), VALUES[::-1])


def test_a_misspelt_argument_is_refused(reverse):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="an argument that it does not have"):
        reverse("sound", z=1)
