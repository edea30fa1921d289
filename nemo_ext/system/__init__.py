"""Helpers for the operating system: files, threads, processes, signals, and importing users' code."""
