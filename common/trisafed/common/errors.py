"""Errors whose message is meant for the user."""


class TrisaFedError(Exception):
    """A problem that the user can fix. Commands print the message, with no traceback."""


class Refused(TrisaFedError):
    """The server turned a request down, and its state is unchanged."""


class Unauthorized(TrisaFedError):
    """The caller holds no valid credential."""


class NameTaken(TrisaFedError):
    """Another live process is connected under this client's name."""


class Busy(TrisaFedError):
    """The server cannot take this request now, and may later."""
