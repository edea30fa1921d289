description: SFT on traces, then GRPO with a zoom tool, on a CPU; learns which corner to look at
defaults: [tiny-grpo]
run:
  steps: 120
model:
  path: demo:corners-warm
  freeze: [vision, projector]  # it can read a crop already, and most early rewards are luck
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
  kl_coef: 0.1  # or it settles on one corner before it has learnt to heed the question
  kl_cap: null  # a capped token has no gradient, so nothing would bring back a tool call that it has dropped
train:
  lr: 8e-4
  warmup_steps: 15
  max_grad_norm: 0.25  # about the usual norm, so that one wild batch cannot undo the run
