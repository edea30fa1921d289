"""Where a step's trajectories come from: the data, the policy's own answers, or a file of groups."""
