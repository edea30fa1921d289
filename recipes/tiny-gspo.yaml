description: GSPO of a tiny model on a CPU; learns to name a shape's colour
defaults: [tiny-grpo]
algorithm:
  name: gspo
  mini_batches: 2
