description: GRPO of Qwen3-VL-8B on geometry3k, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, model/dense]
model:
  path: Qwen/Qwen3-VL-8B-Instruct
rollout:
  tensor: 2
