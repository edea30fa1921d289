description: GRPO of the pretrained SmolVLM-256M on a CPU, with vLLM in bf16; learns to name Fashion-MNIST's products
defaults: [algorithm/grpo, cluster/cpu]
run:
  steps: 40
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {rank: 16}
  keep_tower_output: true
data:
  train: demo:fashion-train
  validation: demo:fashion-validation
  max_pixels: 262144  # one tile
rewards: [nemo_ext.demo.fashion:names_the_class]
algorithm:
  prompts_per_step: 20
  group_size: 8
  kl_coef: 0.1  # or it stops naming the classes that it is slow to learn
rollout:
  engine: vllm
  max_new_tokens: 4
  temperature: 1.3  # it starts out sure of its wrong answers
  reward_workers: 1
  vllm_options:
    block_size: 32  # a CPU's default of 128 is longer than the prompt, so a group would share none of it
    max_num_batched_tokens: 32768  # also sizes the cache of image features, which then holds every photograph
train:
  lr: 2e-4
  warmup_steps: 3
  decay: cosine
  micro_batch_tokens: 2048
validation:
  every: 10
