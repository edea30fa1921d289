description: tiny-grpo with LoRA on attention and on each expert
defaults: [tiny-grpo]
model:
  lora: {rank: 16, alpha: 16}
train:
  lr: 3e-3
