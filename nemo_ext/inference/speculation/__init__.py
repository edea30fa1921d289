"""Speculative decoding in vLLM: its arguments, the drafts from a group's answers, and how drafts are verified."""
