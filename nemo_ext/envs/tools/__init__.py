"""What answers the policy between its turns: tools in either dialect, or an environment."""
