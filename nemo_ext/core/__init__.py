"""The types that every other package shares: trajectories, their token columns, and errors."""
