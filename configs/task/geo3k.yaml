data:
  train: hiyouga/geometry3k@train
  validation: hiyouga/geometry3k@validation
  prompt_template: |-
    {question}
    Reason inside <thinking></thinking>, then give only the result inside <answer></answer>.
  min_pixels: 65536
  max_pixels: 802816  # 784 tokens
  max_tokens: 1024
rewards:
  - {function: math, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: thinking}}
rollout:
  max_new_tokens: 2048
  max_images: 2
