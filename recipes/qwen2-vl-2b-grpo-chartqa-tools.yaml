description: GRPO of Qwen2-VL-2B with tools in OpenThinkIMG's dialect on ChartQA, on one node of 8 H100s
# Start from a model that has had SFT on such traces. tools.server adds OpenThinkIMG's model-backed tools.
defaults: [cluster/h100, algorithm/grpo, task/chartqa]
model:
  path: Qwen/Qwen2-VL-2B-Instruct
  freeze: [vision]
data:
  prompt_template: null
  max_pixels: 200000
  max_tokens: 2048
tools:
  dialect: openthinkimg
  use: [zoom, horizontal_line, vertical_line, mark_point]
  max_turn_tokens: 512
rewards: [relaxed_match]
algorithm:
  prompts_per_step: 64
  group_size: 8
  importance_sampling: token
rollout:
  max_new_tokens: 4096
  max_images: 8
train:
  recompute: [attention, mlp, vision]  # vision costs nothing while the tower is frozen
