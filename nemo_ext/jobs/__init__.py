"""What the commands do: each job checks all that it can, then starts workers and wires the parts together."""
