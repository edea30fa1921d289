description: SPO of a tiny model on a CPU; learns to name a shape's colour from one answer a prompt
defaults: [tiny-grpo, algorithm/spo]
run:
  steps: 200
algorithm:
  prompts_per_step: 128
