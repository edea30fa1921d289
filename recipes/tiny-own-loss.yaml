description: The tiny GRPO run with a loss and an advantage from a file, as yours would be
defaults: [tiny-grpo]
algorithm:
  loss: nemo_ext.examples:sapo
  loss_options: {tau_negative: 1.05}
  advantage: nemo_ext.examples:discounted_by_turn
  advantage_options: {normalize: true}  # without this, the last colour is often not learnt in time
