"""Recipes: their typed schema, and how YAML files and overrides become one."""
