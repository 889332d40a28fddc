"""The failures that the product reports. No message carries memory content or a secret."""


class MaterializerError(Exception):
    """A failure whose message tells the user the cause and, where there is one, the remedy."""


class Unavailable(MaterializerError):
    """A service or the replica cannot answer now. Asking again later may work."""


class Refused(MaterializerError):
    """Going on would be unsafe. Someone has to change the set-up."""


class BadRecord(MaterializerError):
    """A record is not a memory event.

    `cause` is `undecodable`, `malformed` or `oversized`; `field` is the field at fault, if one is.
    """

    def __init__(self, cause: str, detail: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {detail}" if field else detail)
        self.cause = cause
        self.field = field
        self.may_withhold = True  # Unless enough of it was read to rule out a forget or a correction.
