"""Alarms, which name a run that has gone wrong from its metrics. docs/watching.md describes them for users."""
