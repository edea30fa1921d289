"""Helpers that the tests share: fake engines and servers, test data, and ways to run the trainer and the command."""
