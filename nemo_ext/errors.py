"""Errors that the command line shows as a message, without a traceback."""


class UserError(Exception):
    """A mistake in a recipe, a file or the installation. Exit status 2."""


class RunError(Exception):
    """A run that was set up correctly and cannot go on. Exit status 1."""
