description: SPO of a tiny model on a CPU; learns to name a shape's colour from one answer a prompt
defaults: [tiny-grpo, algorithm/spo]
run:
  steps: 200
algorithm:
  prompts_per_step: 128
  kl_coef: 0.1  # or a colour that it stops naming is never rewarded again
