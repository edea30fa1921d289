description: SFT of Qwen3-VL-235B-A22B on your conversations (set data.train), on eight nodes of 8 H100s
defaults: [qwen3-vl-30b-a3b-sft, model/qwen3-vl-235b-a22b]
parallel:
  virtual_stages: 4
train:
  optimizer_offload: 0.5
