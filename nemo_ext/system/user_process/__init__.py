"""Hosts users' rewards, tools, environments and agents in child processes, where no hang or crash can harm the run.

`pool.py` is the entry: it spreads calls over processes, and repeats the calls that were beside a crash. `parent.py` is
the handle on one process, `child.py` is the program that runs in it, and `protocol.py` has the messages between them.
"""
