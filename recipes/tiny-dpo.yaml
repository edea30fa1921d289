description: DPO of a tiny model on a CPU; learns to prefer a shape's true colour
defaults: [model/tiny, algorithm/dpo, task/colours, cluster/cpu]
run:
  steps: 100
model:
  path: demo:warm
data:
  train: demo:pairs
  validation: null
algorithm:
  prompts_per_step: 24
  dpo_sft_coef: 1.0
train:
  lr: 5e-4
  warmup_steps: 5
  decay: cosine
