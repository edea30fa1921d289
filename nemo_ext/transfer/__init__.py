"""Carries weights from the trainer's ranks straight to the engines' ranks, each of which gets only its own shard."""
