description: GRPO of Qwen3.5-122B-A10B on geometry3k, on four nodes of 8 H100s
defaults: [qwen3.5-35b-a3b-grpo-geo3k]
model:
  path: Qwen/Qwen3.5-122B-A10B
cluster:
  nodes: 4
parallel:
  tensor: 2
  pipeline: 4
  virtual_stages: auto
  stage_layers: balanced
train:
  optimizer_offload: 0.6
  overlap_grad_reduce: true
rollout:
  expert_parallel: true
  max_sequences: 768
