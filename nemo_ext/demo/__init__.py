"""Tiny random models and small image and video tasks, made locally for the demo, the `tiny-*` recipes and tests."""
