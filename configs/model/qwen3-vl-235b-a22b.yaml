model:
  path: Qwen/Qwen3-VL-235B-A22B-Instruct
  freeze: [vision]
cluster:
  nodes: 8
parallel:
  tensor: 4
  pipeline: 8
  expert: 8
train:
  optimizer_offload: 1.0
rollout:
  expert_parallel: true
