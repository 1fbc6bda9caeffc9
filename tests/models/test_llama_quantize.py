"""A file from llama.cpp's own quantiser, with every type under four bits, gives what transformers gives."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest

from tests import writers
from tests.helpers import Stages, assert_matches, random_tokens

TYPES = {
    r"blk\.0\.attn_q": "IQ1_S",
    r"blk\.1\.attn_q": "IQ1_M",
    r"blk\.2\.attn_q": "IQ2_XXS",
    r"blk\.0\.attn_output": "IQ2_XS",
    r"blk\.1\.attn_output": "IQ2_S",
    r"blk\.2\.attn_output": "IQ3_XXS",
    "attn_k": "IQ3_S",
    "attn_v": "IQ4_XS",
    "ffn_gate_exps": "Q2_K",
    "ffn_up_exps": "Q3_K",
    "ffn_down_exps": "MXFP4",
}


def write_even_importance(model, path):
    """The smallest types are only made with an importance matrix."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.data.ndim > 1:
            members = len(tensor.data) if tensor.data.ndim == 3 else 1
            writer.add_tensor(f"{tensor.name}.in_sum2", np.ones((members, tensor.data.shape[-1]), np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((members, 1), np.float32))
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's llama-quantize on the path")
def test_a_mixture_of_every_small_type_matches_transformers_over_stages(aligned, cache_dir, tmp_path):
    for folder in "whole", "judge":
        (tmp_path / folder).mkdir()
    whole, _ = writers.write_gguf(aligned("minimax"), tmp_path / "whole", "minimax", lambda _: "F16")
    importance, small = tmp_path / "importance.gguf", tmp_path / "small.gguf"
    write_even_importance(whole, importance)
    choices = [word for name, kind in TYPES.items() for word in ("--tensor-type", f"{name}={kind.lower()}")]
    command = ["llama-quantize", "--imatrix", importance, *choices, whole, small, "Q4_K_M", "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(small).tensors} >= set(TYPES.values())

    _, values = writers.write_gguf(
        aligned("minimax"), tmp_path / "judge", "minimax", lambda _: "F16", quantised_by=small
    )
    tokens = random_tokens(50)
    stages = Stages(small, cache_dir, [1])
    assert_matches(writers.oracle_of(values), tokens, *stages.top(tokens, (47, 1, 2)), 1e-3)
