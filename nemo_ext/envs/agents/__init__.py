"""Runs a user's agent: a function that plays an episode by calling the policy through an OpenAI-compatible server."""
