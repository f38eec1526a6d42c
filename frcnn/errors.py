"""The error that a user can put right."""


class UserError(Exception):
    """Names a file or key and the remedy. Commands print it without a traceback."""
