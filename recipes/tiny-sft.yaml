description: SFT of a tiny random model on a CPU; teaches the demo's answer format
defaults: [model/tiny, algorithm/sft, cluster/cpu]
run:
  steps: 80
data:
  train: demo:format
algorithm:
  prompts_per_step: 18
train:
  lr: 2e-3
  betas: [0.9, 0.9]
  warmup_steps: 4
  final_lr_fraction: 0.02
