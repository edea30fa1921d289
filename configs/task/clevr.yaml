data:
  train: MMInstruction/Clevr_CoGenT_TrainA_70K_Complex@train
  validation: MMInstruction/Clevr_CoGenT_ValA@train
  prompt_template: |-
    {question}
    Reason inside <thinking></thinking>, then give only a number, a word, yes or no inside <answer></answer>.
  min_pixels: 65536
  max_pixels: 802816  # 784 tokens
  max_tokens: 1024
rewards:
  - {function: exact_match, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: thinking}}
rollout:
  max_new_tokens: 1024
  max_images: 2
validation:
  max_rows: 500
