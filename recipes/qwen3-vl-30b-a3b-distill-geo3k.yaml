description: Distillation of Qwen3-VL-235B-A22B into the 30B-A3B on geometry3k, on four nodes of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, algorithm/distill]
teacher:
  path: Qwen/Qwen3-VL-235B-A22B-Instruct
  parallel: {tensor: 4, pipeline: 4, expert: 8}
algorithm:
  group_size: 4
cluster:
  nodes: 4
rollout:
  tensor: 4
train:
  optimizer_offload: 0.0
  overlap_grad_reduce: true
