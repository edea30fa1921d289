description: GRPO of Qwen3.5-35B-A3B on geometry3k, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, model/qwen3.5-35b-a3b]
data:
  template_options: {enable_thinking: true}
  prompt_template: |-  # this model's template opens <think> itself
    {question}
    Reason inside <think></think>, then give only the result inside <answer></answer>.
rewards:
  - {function: math, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: true}}
rollout:
  max_new_tokens: 4096
  max_sequences: 512
  gpu_memory: 0.8
train:
  optimizer_offload: 0.9
