"""What people bring from verl: launch scripts, lists of overrides, and the rewards that they rely on."""
