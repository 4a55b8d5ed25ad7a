"""The errors with which a command can end. Their text is shown to the user unchanged."""


class OperationError(Exception):
    """The operation failed."""

    exit_status = 1


class InputError(OperationError):
    """The input was wrong, and nothing was changed."""

    exit_status = 2


class DeclinedError(OperationError):
    """The user answered no, and nothing was changed."""


class OvertakenError(OperationError):
    """Someone else changed the cluster after the command had looked at it."""
