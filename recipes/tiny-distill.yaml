description: Distillation of a tiny model on a CPU; learns to name a shape's colour from a larger teacher alone
defaults: [tiny-grpo, algorithm/distill]
teacher:
  path: demo:teacher
algorithm:
  group_size: 8
