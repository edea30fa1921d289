description: The zoom task of tiny-tools, played by an agent on the openai client through the endpoint
defaults: [tiny-tools]
run:
  steps: 20
tools:
  use: []
rollout:
  agent: nemo_ext.demo.agent:zooming
  max_new_tokens: 24
validation:
  every: 10
