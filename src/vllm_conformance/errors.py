"""The errors that reach a user as one message and exit status 2."""


class ConformanceError(Exception):
    """The run cannot start or go on. The message names the cause and, where there is one, the fix."""


class ServerLostError(ConformanceError):
    """The server died or stopped answering."""
