"""Kept for job scripts, which run `python -m nemo_ext.cluster.node`."""
