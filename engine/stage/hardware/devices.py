"""A stage's devices as one mesh.

Weights and cache are each device's *own*: the global array is the devices' arrays end to end, and
`shard_map` gives each its own back. A window and its results are *shared*: the same on all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from models.checkpoint.loader import zeros_on
from models.sharding import MESH_AXIS, Shard

Device = Any
OWN = PartitionSpec(MESH_AXIS)
SHARED = PartitionSpec()
# What a CUDA graph may hold. With its loops and branches, the host waits for nothing inside a step. But CUDA refuses
# the events that NCCL records in the body of either, so with several cards the host runs those, each as its own graph.
IN_ANY_GRAPH = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"
ON_ONE_CARD = f"{IN_ANY_GRAPH},CONDITIONAL,WHILE"
ON_SEVERAL_CARDS = f"{IN_ANY_GRAPH},COLLECTIVES"
# XLA counts the KV pool several times, and to save memory that is not short would copy small arrays in every layer.
ON_CARDS = {"xla_gpu_graph_min_graph_size": 1, "xla_disable_hlo_passes": "rematerialization"}
# Hosts that share XLA's autotuning wait for each other, for ever if one finds the step in its cache. Hosts that
# tune apart may compile different programs. Our largest products are not XLA's to tune anyway.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}


class Devices:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.count = len(devices)
        self._mesh = Mesh(np.array(devices), (MESH_AXIS,))
        self._own = NamedSharding(self._mesh, OWN)
        self._shared = NamedSharding(self._mesh, SHARED)
        mine = jax.process_index()
        self.local = [
            (Shard(n, self.count), device) for n, device in enumerate(devices) if device.process_index == mine
        ]
        self._platform = devices[0].platform
        self.are_cards: bool = self._platform == "gpu"
        self.span_hosts = len(self.local) < self.count
        self.asynchronous: bool = self._platform != "cpu"  # They compute while the host's cores do other work.

    def join(self, trees: Sequence[Any]) -> Any:
        """From one tree for each local device. Shapes in place of arrays give shapes."""

        def joined(*arrays: Any) -> Any:
            shape = (self.count * arrays[0].shape[0], *arrays[0].shape[1:])
            if isinstance(arrays[0], jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(shape, arrays[0].dtype, sharding=self._own)
            return jax.make_array_from_single_device_arrays(shape, self._own, list(arrays))

        return jax.tree.map(joined, *trees)

    def split(self, tree: Any) -> list[Any]:
        """The inverse of `join`, which copies nothing."""
        leaves, structure = jax.tree.flatten(tree)
        on_device = [{shard.device: shard.data for shard in leaf.addressable_shards} for leaf in leaves]
        return [jax.tree.unflatten(structure, [leaf[device] for leaf in on_device]) for _, device in self.local]

    def zeros(self, shapes: Any) -> Any:
        def on(device: Device) -> Any:
            if self._platform == "cpu":  # Nothing to compile.
                return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype), device), shapes)
            return zeros_on(device, shapes)

        return self.join([on(device) for _, device in self.local])

    def share(self, tree: Any) -> Any:
        """Every host must give the same values. Unlike `device_put`, this does not stop to compare them."""

        def shared(array: np.ndarray) -> jax.Array:
            copies = [jax.device_put(array, device) for _, device in self.local]
            return jax.make_array_from_single_device_arrays(array.shape, self._shared, copies)

        return jax.tree.map(shared, tree)

    def trace(self, function: Callable[..., tuple[Any, Any]], weights: Any, cache: Any, shared: Any) -> Any:
        """`function(weights, cache, shared)` returns the cache, which it updates in place, and shared results."""
        if self.count > 1:
            function = jax.shard_map(
                function, mesh=self._mesh, in_specs=(OWN, OWN, SHARED), out_specs=(OWN, SHARED), check_vma=False
            )
        own = self._own
        same = self._shared
        jitted = jax.jit(function, in_shardings=(own, own, same), out_shardings=(own, same), donate_argnums=1)
        return jitted.trace(weights, cache, shared)

    def compile(self, lowered: Any, as_graph: bool = True) -> Any:
        return lowered.compile(self.compiler_options(as_graph) or None)

    def compiler_options(self, as_graph: bool = True) -> dict[str, Any]:
        if not self.are_cards:
            return {}
        in_graph = ON_ONE_CARD if self.count == 1 else ON_SEVERAL_CARDS
        alike = UNTUNED if self.span_hosts else {}
        return ON_CARDS | alike | {"xla_gpu_enable_command_buffer": in_graph if as_graph else ""}
