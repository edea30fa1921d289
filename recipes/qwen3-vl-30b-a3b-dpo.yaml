description: DPO of Qwen3-VL-30B-A3B on your pairs (set data.train), on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-sft, algorithm/dpo]
data:
  max_tokens: 4096
