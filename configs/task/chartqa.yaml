data:
  train: HuggingFaceM4/ChartQA@train
  validation: HuggingFaceM4/ChartQA@val
  prompt_template: |-
    {question}
    Reason inside <thinking></thinking>, then give only the number or name inside <answer></answer>.
  min_pixels: 65536
  max_pixels: 802816  # 784 tokens
  max_tokens: 1024
rewards:
  - {function: relaxed_match, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: thinking}}
rollout:
  max_new_tokens: 1024
  max_images: 2
validation:
  max_rows: 500
