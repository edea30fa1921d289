description: GRPO of Qwen3-VL-30B-A3B on geometry3k, on two nodes of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k]
cluster:
  nodes: 2
train:
  optimizer_offload: 0.0
  overlap_grad_reduce: true  # gradients cross the network
