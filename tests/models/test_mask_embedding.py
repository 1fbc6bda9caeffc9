"""`mask_embedding.pt`, as PyTorch writes it."""

import io
import os

import numpy as np
import pytest
import torch

from models.checkpoint.mask_embedding import read_mask_embedding
from models.errors import ModelError

TABLE = torch.arange(24.0).reshape(3, 8)


def read(saved, keep=slice(None)):
    torch.save(saved, file := io.BytesIO())
    return read_mask_embedding(file.getvalue()[keep], "mask_embedding.pt", size=8, mask_token=5)


@pytest.mark.parametrize(
    "saved",
    [
        {"mask_token_id": 5, "embedding": TABLE[1].bfloat16(), "trained": True, "note": None},
        {"embedding": torch.nn.Parameter(TABLE[1:2].half())},
        TABLE[1],  # A view, which is saved with all of its storage.
    ],
)
def test_the_vector_is_read(saved):
    np.testing.assert_array_equal(read(saved), TABLE[1])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"mask_token_id": 6, "embedding": TABLE[1]}, "for another mask_token_id than the config's, which is 5"),
        (TABLE, r"has shape \[3, 8\]"),
        (torch.arange(8), "not one float tensor.*LongStorage"),
        ({"weight": TABLE[1]}, "not one float tensor.*embedding"),
        ([TABLE[1]], "its pickle uses EMPTY_LIST"),
    ],
)
def test_anything_else_is_refused(saved, message):
    with pytest.raises(ModelError, match=message):
        read(saved)


def test_a_truncated_file_is_refused():
    with pytest.raises(ModelError, match=r"mask_embedding\.pt is damaged"):
        read(TABLE[1], keep=slice(300))


def test_nothing_that_the_pickle_names_is_called(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ModelError, match="it holds something else"):
        read({"embedding": MakesFolder()})
    assert not (tmp_path / "made").exists()
