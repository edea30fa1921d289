"""An OpenAI-compatible chat completions endpoint on the run's inference engines, so that any agent can be trained.

The user's agent calls the endpoint as it would call OpenAI. The endpoint records the tokens that it samples for each
episode, and those become the training data.
"""
