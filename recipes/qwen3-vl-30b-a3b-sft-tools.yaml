description: SFT of Qwen3-VL-30B-A3B on your tool traces (set data.train), on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-sft]
run:
  epochs: 2
data:
  max_pixels: 802816  # as in the RL that follows
  max_tokens: 32768
parallel:
  context: 2
  pipeline: 4
  expert: 1
train:
  optimizer_offload: 1.0
tools:
  use: [zoom, horizontal_line, vertical_line, mark_point]
