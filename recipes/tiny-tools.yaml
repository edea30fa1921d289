description: SFT on traces, then GRPO with a zoom tool, on a CPU; learns which corner to look at
defaults: [tiny-grpo]
run:
  steps: 100
model:
  path: demo:corners-habit
data:
  train: demo:corners-train
  validation: demo:corners-validation
  max_pixels: 4096  # half the picture's side, which erases its patterns
tools:
  use: [zoom]
  max_turns: 2
rollout:
  max_new_tokens: 48
algorithm:
  prompts_per_step: 16
  group_size: 12
validation:
  every: 20
