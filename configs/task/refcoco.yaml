# Rows hold a referring expression, an image, and as the answer a box [left, top, right, bottom] from 0 to 1000.
data:
  train: null
  validation: null
  prompt_template: |-
    {question}
    Reason inside <thinking></thinking>, then give its box as [left, top, right, bottom], from 0 to 1000, inside <answer></answer>.
  min_pixels: 65536
  max_pixels: 802816  # 784 tokens
  max_tokens: 1024
rewards:
  - {function: box_iou, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: thinking}}
rollout:
  max_new_tokens: 512
  max_images: 2
validation:
  max_rows: 500
