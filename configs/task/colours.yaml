data:
  train: demo:train
  validation: demo:validation
rewards:
  - {function: exact_match, weight: 1.0}
  - {function: format, weight: 0.1}
rollout:
  max_new_tokens: 8
