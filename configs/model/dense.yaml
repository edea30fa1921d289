# Turns a recipe for the 30B into one for a model of up to 8B without experts.
parallel:
  tensor: 2
  expert: 1
rollout:
  replay_routes: false
train:
  optimizer_offload: 0.0
