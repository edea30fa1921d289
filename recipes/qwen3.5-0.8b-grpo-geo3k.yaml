description: GRPO of Qwen3.5-0.8B on geometry3k, on one node of 8 H100s
defaults: [qwen3.5-35b-a3b-grpo-geo3k, model/dense]
model:
  path: Qwen/Qwen3.5-0.8B
parallel:
  tensor: 1
train:
  recompute: [vision]  # which costs nothing while the tower is frozen
