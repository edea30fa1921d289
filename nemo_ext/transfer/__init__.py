"""Sends updated weights from the trainer's ranks directly to the inference engines' ranks, which is called a refit.

Each engine rank receives only its own shard of the model. `schedule.py` plans the messages once, and `sending.py` and
`receiving.py` follow that plan in every refit.
"""
