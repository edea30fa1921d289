cluster:
  nodes: 1
  gpus_per_node: 8
model:
  dtype: bfloat16
  provider: bridge
  layers: transformer_engine
train:
  recompute: true
  micro_batch_tokens: 16384
rollout:
  engine: vllm
  placement: colocated
  reward_workers: 16
