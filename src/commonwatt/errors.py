"""Errors that a user can correct. The command line prints their message without a traceback."""


class CommonwattError(Exception):
    """Base class. The message names the cause and the remedy."""

    def __str__(self) -> str:
        """Escape non-printable characters, because a message may quote a file's text and be shown in a terminal."""
        return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in super().__str__())


class SettingsError(CommonwattError):
    """An option is unknown, invalid, or conflicts with another option."""


class ReadingsError(CommonwattError):
    """An input file is unreadable or ambiguous."""


class RefusedDeliveryError(ReadingsError):
    """The readings are valid, but a forecast from them would be wrong."""


class RunError(CommonwattError):
    """A stored run is missing, corrupt or incompatible with the request."""


class FederationError(CommonwattError):
    """Federated training cannot start or continue."""


class MemberError(CommonwattError):
    """An external ensemble member cannot be loaded, or fails."""
