description: The zoom task of tiny-tools, played by an agent on the openai client through the endpoint
defaults: [tiny-tools]
tools:
  use: []
rollout:
  agent: nemo_ext.demo.agent:zooming
  max_new_tokens: 24
