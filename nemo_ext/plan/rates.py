"""How fast one rank's hardware is taken to be: assumed for a GPU, and measured for this machine's CPU."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F

from nemo_ext.config.cluster import Cluster

_H100_TFLOPS = 989


@dataclass(frozen=True)
class Rates:
    """All are for each second, but for the times."""

    source: str
    matrix_flops: float
    attention_flops: float
    memory_bytes: float
    node_bytes: float  # to another rank on the node
    network_bytes: float  # to one on another
    host_bytes: float
    host_adam_weights: float
    layer_seconds: float  # what a layer's forward pass costs whatever its size
    expert_seconds: float  # likewise for each expert, where they run one after another
    decoding_layer_seconds: float
    node_latency_seconds: float  # of an all-reduce while decoding
    network_latency_seconds: float

    def between(self, ranks: int, ranks_per_node: int) -> float:
        """Bytes a second in a group that spans so many consecutive ranks."""
        return self.node_bytes if ranks <= ranks_per_node else self.network_bytes

    def shared_by(self, ranks: int) -> "Rates":
        """For each of so many that work at once on one CPU."""
        return replace(
            self,
            matrix_flops=self.matrix_flops / ranks,
            attention_flops=self.attention_flops / ranks,
            memory_bytes=self.memory_bytes / ranks,
        )

    def describe(self) -> str:
        """For the plan's list of assumptions."""
        return (
            f"{self.source}: {self.matrix_flops / 1e12:.3g} TFLOP/s in matrix products and "
            f"{self.attention_flops / 1e12:.3g} in attention; in GB/s, {self.memory_bytes / 1e9:,.0f} from memory, "
            f"{self.node_bytes / 1e9:.3g} within a node, {self.network_bytes / 1e9:.3g} between nodes and "
            f"{self.host_bytes / 1e9:.3g} to the host"
        )


def rates_for(cluster: Cluster) -> Rates:
    """Those of one GPU, or of all this machine's cores together."""
    if not cluster.has_gpus:
        return this_machine()
    speed = cluster.gpu_tflops / _H100_TFLOPS
    return Rates(
        source="these rates for an H100" + ("" if speed == 1 else ", with cluster.gpu_tflops"),
        matrix_flops=450e12 * speed,
        attention_flops=300e12 * speed,
        memory_bytes=2.3e12,
        node_bytes=200e9,
        network_bytes=35e9,
        host_bytes=20e9,
        host_adam_weights=1.2e9,
        layer_seconds=1e-3,
        expert_seconds=0,
        decoding_layer_seconds=60e-6,
        node_latency_seconds=12e-6,
        network_latency_seconds=50e-6,
    )


@cache
def this_machine() -> Rates:
    """Takes a fraction of a second. Other work on the machine lowers them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokens, weight, heads = torch.ones(512, 512), torch.ones(512, 512), torch.ones(1, 4, 512, 64)
    large, other, small = torch.ones(2**24), torch.ones(2**24), torch.ones(8, 8)  # the large ones exceed a cache
    try:
        matrix = 2 * tokens.numel() * len(weight) / _seconds(lambda: F.linear(tokens, weight))
        attention = 4 * heads.numel() * 512 / _seconds(lambda: F.scaled_dot_product_attention(heads, heads, heads))
        memory = 2 * large.nbytes / _seconds(lambda: torch.neg(large, out=other))
        operation = _seconds(lambda: [F.linear(small, small) for _ in range(100)]) / 100
    finally:
        torch.set_num_threads(threads)
    return Rates(
        source="this machine's measured rates",
        matrix_flops=matrix,
        attention_flops=attention,
        memory_bytes=memory,
        node_bytes=memory / 16,  # through sockets
        network_bytes=1e9,
        host_bytes=memory,
        host_adam_weights=math.inf,
        layer_seconds=400 * operation,
        expert_seconds=40 * operation,
        decoding_layer_seconds=250 * operation,
        node_latency_seconds=200e-6,
        network_latency_seconds=500e-6,
    )


def _seconds(work: Callable[[], object]) -> float:
    """The median of a few, after one to warm up."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[3]
