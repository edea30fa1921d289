description: Asynchronous GRPO of Qwen3-VL-235B-A22B on geometry3k, on 256 H100s, half of which generate
defaults: [qwen3-vl-235b-a22b-grpo-geo3k, cluster/async]
cluster:
  nodes: 32
train:
  optimizer_offload: 0.0
rollout:
  gpus: 128
  tensor: 8  # within a node, which leaves a small cache but decodes far faster
  max_sequences: 256
  gpu_memory: 0.88
