defaults: [chartqa]
data:
  prompt_template: |-
    {question}
    Use the tools where they help. End with only the number or name inside <answer></answer>.
  max_tokens: 2048
tools:
  use: [zoom, horizontal_line, vertical_line, mark_point]
  max_turn_tokens: 1024
rewards:
  - {function: relaxed_match, weight: 0.9}
  - {function: format, weight: 0.1}
rollout:
  max_new_tokens: 14336
  max_images: 8
