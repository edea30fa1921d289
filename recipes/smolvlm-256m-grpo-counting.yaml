description: GRPO of the pretrained SmolVLM-256M on a CPU, in under an hour; learns to count circles
defaults: [algorithm/grpo, cluster/cpu]
run:
  steps: 45
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32
  lora: {rank: 16}
  keep_tower_output: true
data:
  train: demo:counting-train
  validation: demo:counting-validation
  max_pixels: 262144  # one tile
rewards: [first_number]
algorithm:
  prompts_per_step: 9
  group_size: 16
rollout:
  max_new_tokens: 8
  temperature: 1.3  # it starts out sure of its wrong answers
  reward_workers: 1
train:
  lr: 1e-4
  warmup_steps: 3
  decay: cosine
  micro_batch_tokens: 2048
validation:
  every: 15
