description: SFT of Qwen3-VL-30B-A3B on your conversations (set data.train), on one node of 8 H100s
defaults: [cluster/h100, model/qwen3-vl-30b-a3b, algorithm/sft]
run:
  steps: 500
data:
  min_pixels: 65536
  max_pixels: 1048576  # 1,024 tokens
  max_tokens: 8192
algorithm:
  prompts_per_step: 128
parallel:
  tensor: 1
train:
  warmup_steps: 20
  optimizer_offload: 0.6
