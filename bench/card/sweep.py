"""The other values of each tuning choice, with the windows that they bear on."""

from typing import NamedTuple

from bench.card.scale import Scale, Shape


class Variant(NamedTuple):
    choice: str  # A field of `Tuning`.
    value: int
    shape: Shape


def variants(scale: Scale) -> list[Variant]:
    one = Shape(1, scale.short_context)
    few = Shape(scale.decode_rows[1], scale.short_context)
    many = Shape(scale.decode_rows[-1], scale.short_context)
    far = Shape(1, scale.long_context)
    prompt = Shape(scale.prompt_rows, scale.short_context)
    return [
        Variant("overlap", False, one),
        Variant("fused_rows", 0, one),
        Variant("warps", 1024, one),
        Variant("warps", 8192, one),
        Variant("warps", 1024, few),
        Variant("prefetched_mib", 0, one),
        Variant("prefetched_mib", 32, one),
        Variant("streamed_rows", many.rows - 1, many),
        Variant("few_picks", 0, many),
        Variant("split_attention_rows", 0, many),
        Variant("attention_blocks", 128, one),
        Variant("attention_blocks", 128, far),
        Variant("attention_blocks", 512, far),
        Variant("streamed_picks", prompt.rows, prompt),
    ]
