description: SFT of a tiny random model on tool traces, on a CPU; teaches it to zoom and read, but not where
defaults: [tiny-sft]
run:
  steps: 200
model:
  path: demo:corners-random
data:
  train: demo:corners-traces
  max_pixels: 4096
algorithm:
  prompts_per_step: 32
train:
  lr: 1e-3
  betas: [0.9, 0.95]
  warmup_steps: 10
checkpoint:
  every: 200
