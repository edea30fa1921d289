description: GRPO of a tiny Qwen3.5-MoE on a CPU; learns to name a shape's colour
defaults: [tiny-grpo]
model:
  path: demo:hybrid-warm
