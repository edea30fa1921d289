description: GRPO of Qwen3-VL-30B-A3B on your questions about videos (set data.train), on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k]
data:
  train: null
  validation: null
  max_tokens: 8192
  video:
    fps: 2
    max_frames: 64
    max_pixels: 262144  # 256 tokens for each pair of frames
rewards:
  - {function: exact_match, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: thinking}}
algorithm:
  prompts_per_step: 128
  group_size: 8
rollout:
  max_new_tokens: 1024
  max_videos: 2
  tensor: 4
