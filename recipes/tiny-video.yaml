description: GRPO of a tiny model on a CPU; learns from the order of frames whether a shape brightens or darkens
defaults: [tiny-grpo]
run:
  steps: 60
model:
  path: demo:fades-warm
data:
  train: demo:fades-train
  validation: demo:fades-validation
algorithm:
  group_size: 8
