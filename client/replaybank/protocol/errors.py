"""The errors, which cross the wire by class name."""


class ReplayError(Exception):
    """The root of every replaybank error."""

    status = 400

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status or self.status


class InvalidRequest(ReplayError, ValueError):
    """The input is wrong. Nothing was changed."""


class Unauthorized(ReplayError):
    """The token is missing or wrong, or the server belongs to another account."""

    status = 401


class NotFound(ReplayError):
    """There is no such buffer or row."""

    status = 404


class Timeout(ReplayError, TimeoutError):
    """The wait lasted longer than `timeout`. The message says what it was for."""

    status = 408


class NeverCreated(NotFound, Timeout):
    """The wait for a name to exist ran out."""


class Conflict(ReplayError):
    """The request contradicts what the server already holds."""

    status = 409


class Damaged(Conflict):
    """A file of the server's does not hold what was written to it."""


class OutOfSpace(ReplayError):
    """The server's memory budget or disk cannot take the request. Nothing was changed."""

    status = 413


class ServerFault(ReplayError):
    """A bug in the server, whose log has the traceback. The request may have been carried out in part."""

    status = 500


class Unavailable(ReplayError):
    """The server cannot be reached, or is stopping."""

    status = 503


BY_NAME: dict[str, type[ReplayError]] = {
    error.__name__: error for error in (*ReplayError.__subclasses__(), NeverCreated, Damaged)
}
