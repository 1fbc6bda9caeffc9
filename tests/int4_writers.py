"""Tiny AWQ, GPTQ and compressed-tensors checkpoints, beside their exact values."""

import re
from typing import NamedTuple

import torch

from tests import writers

QUANTISED = re.compile(r"model\.layers\..*(_proj\w*|\.w\d)\.weight")


class Recipe(NamedTuple):
    packing: str
    group: int = 128  # Or -1 for a whole row.
    scales: torch.dtype = torch.float16
    symmetric: bool = False
    act_order: bool = False

    def config(self):
        if self.packing == "awq":
            return {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "GEMM", "zero_point": True}
        if self.packing.startswith("gptq"):
            settings = {"bits": 4, "group_size": self.group, "desc_act": self.act_order, "sym": self.symmetric}
            return {"quant_method": "gptq", "checkpoint_format": self.packing} | settings
        weights = {"type": "int", "num_bits": 4, "symmetric": self.symmetric, "group_size": self.group}
        weights |= {"strategy": "group" if self.group > 0 else "channel", "actorder": self.act_order and "group"}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


class Rounded(NamedTuple):
    codes: torch.Tensor  # [outputs, inputs], from 0 to 15.
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor  # [outputs, groups]
    group_of: torch.Tensor  # [inputs]

    def values(self):
        return (self.codes - self.zeros[:, self.group_of]) * self.scales.float()[:, self.group_of]


def rounded(x, recipe):
    """With random scales and zero points, so that no two groups could be taken for each other."""
    outputs, inputs = x.shape
    group_of = torch.arange(inputs) // (recipe.group if recipe.group > 0 else inputs)
    shape = outputs, int(group_of[-1]) + 1
    if recipe.act_order:
        group_of = group_of[torch.randperm(inputs)]
    scales = (torch.rand(shape).add(1) * x.std() / 4).to(recipe.scales)
    zeros = torch.full(shape, 8) if recipe.symmetric else torch.randint(0, 16, shape)
    codes = (x / scales.float()[:, group_of] + zeros[:, group_of]).round().clamp(0, 15).long()
    return Rounded(codes, scales, zeros, group_of)


def words(codes, order=range(8)):
    """Eight of each line's codes in an int32. Place n of a word has code `order[n]`."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % 8)).reshape(len(codes), -1, 8)
    return sum(padded[..., code] * 16**place for place, code in enumerate(order)).to(torch.int32)


def packed(matrix, recipe):
    codes, scales, zeros, group_of = matrix
    if recipe.packing == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
    if recipe.packing.startswith("gptq"):
        stored_zeros = words(zeros.T - 1 if recipe.packing == "gptq" else zeros.T)
        return {"qweight": words(codes).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": group_of.int()}
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    if not recipe.symmetric:
        tensors["weight_zero_point"] = words(zeros.T).T
    if recipe.act_order:
        tensors["weight_g_idx"] = group_of.int()
    return tensors


def write(source, folder, recipe):
    """Returns the four-bit checkpoint, and one of its values."""
    torch.manual_seed(0)
    values = writers.tensors_in(source)
    stored = dict(values)
    for name in filter(QUANTISED.fullmatch, list(values)):
        matrix = rounded(stored.pop(name), recipe)
        values[name] = matrix.values()
        stored |= {name.removesuffix("weight") + suffix: x for suffix, x in packed(matrix, recipe).items()}
    return (
        writers.rewritten(source, folder / "int4", stored, quantization_config=recipe.config()),
        writers.rewritten(source, folder / "values", values),
    )
