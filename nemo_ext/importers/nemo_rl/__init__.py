"""What people bring from NeMo-RL: recipes, environments, and the rewards that its recipes name."""
