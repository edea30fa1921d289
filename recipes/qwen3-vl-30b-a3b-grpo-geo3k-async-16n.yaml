description: Asynchronous GRPO of Qwen3-VL-30B-A3B on geometry3k, on 128 H100s, half of which generate
defaults: [qwen3-vl-30b-a3b-grpo-geo3k-async-4n]
cluster:
  nodes: 16
train:
  optimizer_offload: 0.0
rollout:
  gpus: 64
  tensor: 4
  max_staleness: 4
