"""Rewards, tools and environments: all that answers the policy."""
