description: DPO of a tiny model on a CPU; learns to prefer a shape's true colour
defaults: [model/tiny, algorithm/dpo, task/colours, cluster/cpu]
run:
  steps: 120
model:
  path: demo:warm
data:
  train: demo:pairs
  validation: demo:pairs-validation
algorithm:
  prompts_per_step: 24
  dpo_beta: 0.5
train:
  lr: 1e-3
  warmup_steps: 5
  decay: cosine
