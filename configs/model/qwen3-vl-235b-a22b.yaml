model:
  path: Qwen/Qwen3-VL-235B-A22B-Instruct
  freeze: [vision]
cluster:
  nodes: 8
parallel:
  tensor: 4
  pipeline: 8
  expert: 8
  virtual_stages: auto
  stage_layers: balanced
train:
  optimizer_offload: 1.0
  overlap_grad_reduce: true
rollout:
  expert_parallel: true
