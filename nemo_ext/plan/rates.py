"""The hardware speeds that the time estimates use: assumed for a GPU, and measured for this machine's CPU."""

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
    """The compute throughput, bandwidths and fixed overheads of one rank's hardware.

    Fields whose names end in `_seconds` are times. The other numbers are rates: FLOPs, bytes or parameters per second.
    """

    source: str  # where the numbers come from, for printing
    matrix_flops: float
    attention_flops: float
    memory_bytes: float  # the device's memory bandwidth
    node_bytes: float  # the bandwidth to another rank on the same node
    network_bytes: float  # the bandwidth to a rank on another node
    host_bytes: float  # the bandwidth between the device and host memory
    host_adam_weights: float  # the parameters that Adam updates per second when it is offloaded to the CPU
    layer_seconds: float  # the fixed overhead of a layer's forward pass in training
    expert_seconds: float  # the fixed overhead of each expert, where experts run one after another
    decoding_layer_seconds: float  # the fixed overhead of a layer in one decoding iteration
    sequence_seconds: float  # the host's work for one running answer in a decoding iteration, such as scheduling it
    routes_seconds: float  # the host's further work for that answer if its experts are recorded
    node_latency_seconds: float  # the latency of an all-reduce within a node while decoding
    network_latency_seconds: float  # the latency of an all-reduce across nodes while decoding

    def group_bandwidth(self, ranks: int, ranks_per_node: int) -> float:
        """Returns the bandwidth, in bytes per second, within a process group that spans `ranks` consecutive ranks.

        This is the intra-node bandwidth if the group fits on one node, and otherwise the network's.
        """
        return self.node_bytes if ranks <= ranks_per_node else self.network_bytes

    def shared_by(self, ranks: int) -> "Rates":
        """Returns each rank's share of the compute and memory bandwidth, when `ranks` ranks run at once on one CPU."""
        return replace(
            self,
            matrix_flops=self.matrix_flops / ranks,
            attention_flops=self.attention_flops / ranks,
            memory_bytes=self.memory_bytes / ranks,
        )

    def describe(self) -> str:
        """Returns the main hardware speeds as one line, for the assumptions that `nemo-ext plan` prints."""
        return (
            f"{self.source}: {self.matrix_flops / 1e12:.3g} TFLOP/s in matrix products and "
            f"{self.attention_flops / 1e12:.3g} in attention; in GB/s, {self.memory_bytes / 1e9:,.0f} from memory, "
            f"{self.node_bytes / 1e9:.3g} within a node, {self.network_bytes / 1e9:.3g} between nodes and "
            f"{self.host_bytes / 1e9:.3g} to the host"
        )


def rates_for(cluster: Cluster) -> Rates:
    """Returns the hardware speeds of one GPU of the cluster or, if it has no GPUs, of this machine's whole CPU.

    A GPU's speeds are those assumed for an H100, with the compute scaled by `cluster.gpu_tflops`.
    """
    if not cluster.has_gpus:
        return measure_cpu_rates()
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
        sequence_seconds=64e-6,
        routes_seconds=25e-6,
        node_latency_seconds=12e-6,
        network_latency_seconds=50e-6,
    )


@cache
def measure_cpu_rates() -> Rates:
    """Measures the compute throughput and memory bandwidth of this machine's CPU, using all the available cores.

    The measurement takes a fraction of a second, and is cached. Other load on the machine lowers the result.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    tokens, weight, heads = torch.ones(512, 512), torch.ones(512, 512), torch.ones(1, 4, 512, 64)
    large, other, small = torch.ones(2**24), torch.ones(2**24), torch.ones(8, 8)  # the large ones exceed CPU caches
    try:
        matrix = 2 * tokens.numel() * len(weight) / _median_time(lambda: F.linear(tokens, weight))
        attention = 4 * heads.numel() * 512 / _median_time(lambda: F.scaled_dot_product_attention(heads, heads, heads))
        memory = 2 * large.nbytes / _median_time(lambda: torch.neg(large, out=other))
        operation = _median_time(lambda: [F.linear(small, small) for _ in range(100)]) / 100
    finally:
        torch.set_num_threads(threads)
    return Rates(
        source="this machine's measured rates",
        matrix_flops=matrix,
        attention_flops=attention,
        memory_bytes=memory,
        node_bytes=memory / 16,  # CPU ranks communicate through sockets
        network_bytes=1e9,
        host_bytes=memory,
        host_adam_weights=math.inf,
        layer_seconds=400 * operation,
        expert_seconds=40 * operation,
        decoding_layer_seconds=250 * operation,
        sequence_seconds=0,  # negligible beside a forward pass on a CPU
        routes_seconds=0,
        node_latency_seconds=200e-6,
        network_latency_seconds=500e-6,
    )


def _median_time(work: Callable[[], object]) -> float:
    """Returns the median time of seven calls of `work`, after one call to warm up."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[3]
