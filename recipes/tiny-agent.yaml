description: The zoom task of tiny-tools, played by an agent on the openai client through the endpoint
defaults: [tiny-tools]
run:
  steps: 60
tools:
  use: []
rollout:
  agent: nemo_ext.demo.agent:zooming
  max_new_tokens: 24
# The policy must keep trying every corner until it has found what decides between them.
algorithm:
  kl_coef: 0.05
train:
  decay: constant
