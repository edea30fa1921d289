"""Runs a user's agent: a function that plays an episode by asking an OpenAI-compatible server."""
