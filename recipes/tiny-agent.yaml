description: An easier form of the zoom task, played by an agent on the openai client through the endpoint
defaults: [tiny-grpo]
run:
  steps: 20
model:
  path: demo:corners-habit
data:
  train: demo:corners-train
  validation: demo:corners-validation
  max_pixels: 4096  # half the picture's side, which erases its patterns
rollout:
  agent: nemo_ext.demo.agent:zooming
  max_new_tokens: 24
algorithm:
  prompts_per_step: 16
  group_size: 12
