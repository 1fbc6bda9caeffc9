"""NVFP4, MXFP8 and FP8 as their tools store them. `ml_dtypes` and PyTorch do the rounding and give the values."""

import json
import re

import ml_dtypes
import numpy as np
import torch

from tests import writers

FP4, FP8 = ml_dtypes.float4_e2m1fn, torch.float8_e4m3fn
MINIMAX = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "group_size": 16, "moe_quant_algo": "NVFP4"}


def nvfp4(x, compressed=False):
    """Like the others here, it returns a matrix's tensors by their suffixes, and its values."""
    groups = x.reshape(len(x), -1, 16)
    scale = x.abs().max() / (6 * 448)
    subscales = (groups.abs().amax(-1) / (6 * scale)).clamp(2**-9, 448).to(FP8)
    steps = subscales.float()[..., None] / (1 / scale) if compressed else subscales.float()[..., None] * scale
    codes = (groups / steps).clamp(-6, 6).numpy().astype(FP4)
    values = (torch.from_numpy(codes.astype(np.float32)) * steps).reshape(x.shape)
    nibbles = torch.from_numpy(codes.view(np.uint8)).reshape(x.shape)
    pairs = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    if compressed:
        own = {"weight_packed": pairs, "weight_global_scale": 1 / scale[None], "input_global_scale": torch.ones(1)}
    else:
        own = {"weight": pairs, "weight_scale_2": scale, "input_scale": torch.tensor(1.0)}
    return own | {"weight_scale": subscales}, values


def mxfp8(x, suffix="weight_scale_inv", dtype=torch.uint8):
    groups = x.reshape(len(x), -1, 32)
    scales = (groups.abs().amax(-1) / 448).log2().ceil().exp2().to(torch.float8_e8m0fnu)
    codes = (groups / scales.float()[..., None]).to(FP8)
    values = codes.float() * scales.float()[..., None]
    return {"weight": codes.reshape(x.shape), suffix: scales.view(dtype)}, values.reshape(x.shape)


def fp8(x, block=None):
    """ModelOpt's: one scale, or one for each square block."""
    tiles = x.reshape(len(x) // block, block, -1, block) if block else x
    scales = (tiles.abs().amax((1, 3), keepdim=True) if block else x.abs().max()) / 448
    codes = (tiles / scales).to(FP8)
    values = codes.float() * scales
    return {"weight": codes.reshape(x.shape), "weight_scale": scales}, values.reshape(x.shape)


def write(source, folder, rounding, **config):
    """`rounding(name)` is one of the above, or None. Returns the checkpoint, with an index, and one of its values."""
    stored, values = {}, writers.tensors_in(source)
    for name, x in list(values.items()):
        if re.search(r"(?<!eh)_proj\w*\.weight|\.w\d\.", name) and (rounded := rounding(name)):
            own, values[name] = rounded(x)
            stored |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in own.items()}
        else:
            stored[name] = x.bfloat16()
    path = writers.rewritten(source, folder / "quantised", stored, dtype="bfloat16", **config)
    index = {"weight_map": dict.fromkeys(stored, "model.safetensors")}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))
    return path, writers.rewritten(source, folder / "values", values)
