"""Reads datasets and turns their rows into token ids, with the position of each image and video recorded.

A row is one record in a data file. A `Sample` is the conversation read from a row, and an `Example` is a sample with
its token ids. `rows.py` reads samples, `dataset.py` encodes them, and `stream.py` decides their order.
"""
