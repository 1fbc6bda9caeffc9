"""Draft heads that are named by their id, on the Hugging Face of `test_hub.py`."""

import numpy as np
import pytest

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import find_head, save_head
from models.checkpoint.loader import tensors_of
from models.errors import ModelError
from tests import judges
from tests.helpers import quiet
from tests.models import test_hub

hub = test_hub.hub


@pytest.mark.parametrize("kind", [judges.SpecForge, judges.ZLab])
def test_a_published_head_is_opened_without_its_matrices_and_then_fetched(hub, checkpoint, tmp_path, kind):
    model, folder = checkpoint("llama")
    hub.folder = tmp_path / "head"
    hub.folder.mkdir()
    kind.write(model, hub.folder)
    trunk = Checkpoint(str(folder), tmp_path)
    local = find_head(trunk, str(hub.folder), tmp_path)
    remote = find_head(trunk, "example/tiny", tmp_path)
    assert remote.identity == local.identity
    assert sum(size for _, size in hub.sent) < 0.05 * (hub.folder / "model.safetensors").stat().st_size
    names = [*tensors_of(remote.build, remote.store), "fc.weight"]
    remote.store.fetch(names, quiet)
    hub.folder = None  # Any further request would fail.
    again = find_head(trunk, "example/tiny", tmp_path)
    assert again.identity == local.identity
    for name in names:
        np.testing.assert_array_equal(again.store.values(name), local.store.values(name))


def test_a_trained_mtp_head_is_fetched_only_for_its_own_model(hub, checkpoint, tmp_path):
    trunk = Checkpoint(str(checkpoint("llama")[1]), tmp_path)
    tensors = {"eh_proj.weight": np.arange(6, dtype=np.float32).reshape(2, 3)}
    hub.folder = tmp_path / "head"
    save_head(hub.folder, trunk, tensors, width=8, agreement=[])
    with pytest.raises(ModelError, match="the MTP head in example/tiny was trained for"):
        find_head(Checkpoint(str(checkpoint("minimax")[1]), tmp_path), "example/tiny", tmp_path)
    assert [name for name, _ in hub.sent if name] == ["head.json"]
    np.testing.assert_equal(find_head(trunk, "example/tiny", tmp_path).tensors(), tensors)
    hub.folder = None
    np.testing.assert_equal(find_head(trunk, "example/tiny", tmp_path).tensors(), tensors)
