description: GRPO of Qwen2.5-VL-7B on geometry3k, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, model/dense]
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
data:
  max_pixels: 614656  # 784 tokens of 28 pixels
train:
  recompute: [attention, mlp, vision]  # vision costs nothing while the tower is frozen
