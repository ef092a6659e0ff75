"""Which source addresses this machine has."""

import socket


def why_unusable(address: str) -> str:
    """Empty if mail can leave from the address."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError as error:
        return error.strerror or str(error)
    return ""
