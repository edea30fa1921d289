"""Produces the observations between the policy's turns, by running its tool calls or stepping a user's environment."""
