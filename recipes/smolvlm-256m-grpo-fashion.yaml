description: GRPO of the pretrained SmolVLM-256M on a CPU, with vLLM in bf16; learns to name Fashion-MNIST's products
defaults: [algorithm/grpo, cluster/cpu]
run:
  steps: 80
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision]
data:
  train: demo:fashion-train
  validation: demo:fashion-validation
  max_pixels: 262144  # one tile
rewards: [nemo_ext.demo.fashion:names_the_class]
algorithm:
  prompts_per_step: 12
  group_size: 32  # at first it names some classes rightly once in 30 answers
  normalize_advantages: mean  # or those classes lose to the ones that it knows, and are never sampled again
rollout:
  engine: vllm
  placement: separate  # on a CPU, sleep mode would only copy the trainer's state within the same memory
  max_new_tokens: 4
  temperature: 1.3  # it starts out sure of its wrong answers
  reward_workers: 1
train:
  lr: 2e-5
  betas: [0.5, 0.999]  # with more momentum it overshoots, and grows sure before it is right
  warmup_steps: 3
  decay: cosine
  micro_batch_tokens: 2048
validation:
  every: 20
checkpoint:
  background: false  # which would keep a copy of the weights and the optimizer's state, 2 GB, in memory
