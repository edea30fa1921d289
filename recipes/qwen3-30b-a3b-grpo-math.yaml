description: GRPO of the text-only Qwen3-30B-A3B in the shape of NeMo-RL's published run, on four nodes of 8 H100s
defaults: [cluster/h100, algorithm/grpo]
run:
  steps: 100
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: nvidia/OpenMathInstruct-2@train_1M
  columns: {prompt: problem, answer: expected_answer}
  ignored_columns: [generated_solution, problem_source]
  prompt_template: |-
    {question}
    Reason step by step, and put the result in \boxed{}.
  max_tokens: 384  # NeMo-RL allows 4,096 for prompt and answer together
rewards: [math]
algorithm:
  prompts_per_step: 64
  group_size: 32
  baseline: leave_one_out
  kl_coef: 0.01
rollout:
  max_new_tokens: 3712
  tensor: 4
train:
  lr: 3e-7
  warmup_steps: 50
  weight_decay: 0.01
  overlap_grad_reduce: true
parallel:
  pipeline: 8
  virtual_stages: auto
  stage_layers: balanced
cluster:
  nodes: 4
plan:
  prompt_tokens: 100
  answer_tokens: 3200
