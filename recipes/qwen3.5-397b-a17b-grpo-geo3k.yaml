description: GRPO of Qwen3.5-397B-A17B on geometry3k, on sixteen nodes of 8 H100s
defaults: [qwen3.5-122b-a10b-grpo-geo3k]
model:
  path: Qwen/Qwen3.5-397B-A17B
cluster:
  nodes: 16
parallel:
  pipeline: 8
  expert: 16
rollout:
  tensor: 16  # as many as its recurrent heads allow
  max_sequences: 384
