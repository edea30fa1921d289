"""Starts a run's worker processes, on one machine or through Ray, and provides typed handles for calling them.

The package also writes Slurm job scripts, and starts Ray on a job's nodes.
"""
