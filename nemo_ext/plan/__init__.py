"""Estimates a recipe's memory use and step time for `nemo-ext plan`, without a GPU or the model's weights."""
