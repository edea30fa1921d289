"""OpenAI's chat completions, served from the live engines, so that any agent can be trained."""
