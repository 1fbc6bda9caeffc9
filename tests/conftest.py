import functools

import pytest

from models.kernels.build import build, native_compiler
from tests import tiny


@pytest.fixture(scope="session")
def cache_dir(request):
    """Kept between runs, in pytest's own cache, so that the kernels are built once."""
    folder = request.config.cache.mkdir("farstage")
    build(native_compiler(), folder)
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's tiny model and its folder. GLM's has an MTP layer, and Llama's is a single file."""

    @functools.cache
    def make(family):
        model = tiny.oracle(family)
        folder = tiny.save(model, tmp_path_factory.mktemp(family), sharded=family != "llama")
        if family == "glm":
            tiny.add_tensors(folder, tiny.mtp_tensors(tiny.mtp_oracle(model)))
        return model, folder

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
