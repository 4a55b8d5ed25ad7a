"""The ways in which a command can end badly. Their text is shown to the user as it is."""


class OperationError(Exception):
    """The operation failed."""

    exit_status = 1


class InputError(OperationError):
    """The input was wrong, and nothing was changed."""

    exit_status = 2


class DeclinedError(OperationError):
    """The person answered no, and nothing was changed."""


class OvertakenError(OperationError):
    """Someone else changed the cluster after the command had looked at it."""
