description: GRPO of a tiny model on a CPU; learns to name a shape's colour
defaults: [model/tiny, algorithm/grpo, task/colours, cluster/cpu]
run:
  steps: 120
model:
  path: demo:warm
algorithm:
  prompts_per_step: 24
  group_size: 16
rollout:
  max_sequences: 512
train:
  lr: 3e-4
  warmup_steps: 5
  decay: cosine
