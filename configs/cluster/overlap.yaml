# On GPUs, also set rollout.gpus.
rollout:
  placement: separate
  overlap: true
algorithm:
  importance_sampling: token
