"""The bytes of each part of a model, as a device would hold it. No weight is read."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from models.checkpoint.heads import Head
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init
from models.checkpoint.published_head import PublishedHead
from models.checkpoint.weights import Weights, bytes_of
from models.config import ModelConfig
from models.families import family_of
from models.layers.experts import Experts
from models.quant.policy import Catalogue, Slice, held_format, is_routed
from models.sharding import Shard
from models.trunk import Trunk


@dataclasses.dataclass(frozen=True)
class Size:
    dense: int = 0  # Held, and read by every window.
    experts: int = 0  # Held, and read if chosen.
    idle: int = 0  # Held, and hardly read by plain decoding.
    download: int = 0
    weights: int = 0  # That one row is multiplied by,
    routed: int = 0  # those of them that are in experts,
    coded: int = 0  # and those of them that a CPU multiplies as integers.

    def __add__(self, other: "Size") -> "Size":
        return self._combined(other, operator.add)

    def __sub__(self, other: "Size") -> "Size":
        return self._combined(other, operator.sub)

    def _combined(self, other: "Size", combine: Callable[[Any, Any], Any]) -> "Size":
        return Size(
            dense=combine(self.dense, other.dense),
            experts=combine(self.experts, other.experts),
            idle=combine(self.idle, other.idle),
            download=combine(self.download, other.download),
            weights=combine(self.weights, other.weights),
            routed=combine(self.routed, other.routed),
            coded=combine(self.coded, other.coded),
        )

    @property
    def held(self) -> int:
        return self.dense + self.experts + self.idle

    def resting(self) -> "Size":
        return Size(idle=self.held, download=self.download)


class Sizes:
    """For one of a stage's devices; downloads are for the whole stage."""

    def __init__(
        self,
        config: ModelConfig,
        catalogue: Catalogue,
        load_config: LoadConfig,
        head: Head | None = None,
        boundaries: Sequence[int] = (),
    ) -> None:
        self.config = config
        self.catalogue = catalogue
        self.load_config = load_config
        self.head = head
        self.boundaries = boundaries
        self.ends = functools.cache(self._ends)

    @functools.cached_property
    def layers(self) -> list[Size]:
        return [self.layer(index) + self._projection(index) for index in range(self.config.num_hidden_layers)]

    @functools.cached_property
    def output(self) -> Size:
        """The last norm and the output matrix."""
        depth = self.config.num_hidden_layers
        return self._measure(lambda weights: Trunk(weights, self.config, range(depth, depth)))

    @functools.cached_property
    def draft_head(self) -> Size:
        return self._measure(self.head.build, self.head.expected) if self.head else Size()

    def layer(self, index: int) -> Size:
        build_layer = family_of(self.config).build_layer
        return self._measure(lambda weights: build_layer(weights / f"model.layers.{index}", self.config, index))

    def _projection(self, index: int) -> Size:
        """A head's columns for the state that enters a layer, which go wherever that layer does."""
        head = self.head
        if not isinstance(head, PublishedHead) or not {index, index + 1} & set(self.boundaries):
            return Size()
        layers = range(index, index + 1)
        size = self._measure(lambda weights: head.build_projection(weights, self.boundaries, layers), head.expected)
        # A stage downloads all of `fc`, but only once.
        return size if index == self.boundaries[0] else dataclasses.replace(size, download=0)

    def _ends(self, first: bool, last: bool) -> Size:
        """What a stage has besides its layers."""
        config = self.config
        size = self.output + self.draft_head.resting() if last else Size()
        embeds = first or (last and self.head and self.head.uses_trunk_embedding)
        embedding_is_head = last and config.tie_word_embeddings
        if embeds and not embedding_is_head:
            size += self._measure(lambda weights: Trunk(weights, config, range(0))).resting()
        return size

    def _measure(self, build: Callable[[Weights], object], catalogue: Catalogue | None = None) -> Size:
        catalogue = catalogue or self.catalogue
        top_k, count = self.config.routing
        module, source = abstract_init(build, catalogue, self.load_config)
        modules = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Experts))
        experts = bytes_of([node for node in modules if isinstance(node, Experts)])
        unrouted = sum(len(part.rows) * len(part.columns) for part in source.asked if not is_routed(part.name))
        in_experts = sum(len(part.rows) * len(part.columns) for part in source.asked if is_routed(part.name))
        routed = in_experts * top_k // count
        coded = sum(
            len(part.rows) * len(part.columns) * (top_k / count if is_routed(part.name) else 1)
            for part in source.asked
            if self._is_coded(part, catalogue)
        )
        if self.load_config.shard.count > 1:
            source = abstract_init(build, catalogue, dataclasses.replace(self.load_config, shard=Shard()))[1]
        shapes = {part.name: part.shape for part in source.asked}
        stored = (catalogue.format(name, shape).bytes_of(shape) for name, shape in shapes.items())
        return Size(
            dense=bytes_of(module) - experts,
            experts=experts,
            download=sum(stored),
            weights=unrouted + routed,
            routed=routed,
            coded=int(coded),
        )

    def _is_coded(self, part: Slice, catalogue: Catalogue) -> bool:
        dtype = self.load_config.kernels.dtype
        if len(part.shape) < 2 or dtype != "bfloat16":
            return False
        held = held_format(
            catalogue.format(part.name, part.shape), part, dtype=dtype, quantize=self.load_config.quantize
        )
        return held.quantised and held.kind != "fp8"
