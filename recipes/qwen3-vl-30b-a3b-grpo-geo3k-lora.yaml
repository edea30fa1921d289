description: GRPO of Qwen3-VL-30B-A3B with LoRA on geometry3k, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k]
model:
  lora: {rank: 16}
parallel:  # without AdamW's state for the whole model, each GPU has room for whole layers
  tensor: 1
  pipeline: 2
  expert: 1
  virtual_stages: auto
train:
  lr: 1e-5
  optimizer_offload: 0.0
