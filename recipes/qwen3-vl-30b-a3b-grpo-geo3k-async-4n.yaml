description: Asynchronous GRPO of Qwen3-VL-30B-A3B on geometry3k, on 32 H100s, half of which generate
defaults: [qwen3-vl-30b-a3b-grpo-geo3k-2n, cluster/async]
cluster:
  nodes: 4
parallel:
  tensor: 1
train:
  optimizer_offload: 0.1
rollout:
  gpus: 16
  max_staleness: 2
  gpu_memory: 0.85  # no trainer shares them
