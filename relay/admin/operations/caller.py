"""Who asks for an operation."""

from typing import Final, Literal, NamedTuple


class Caller(NamedTuple):
    role: Literal["admin", "user", "metrics"]
    user: str = ""  # Set only for a user's token.
    via: str = ""  # How it proved that, for the audit log.
    address: str = ""  # The client's IP address, if it came over HTTP.


ADMIN: Final = Caller("admin")
