"""Why a client's TLS handshake failed. A printer's own display seldom says."""

import re
from typing import Final

from relay.log import log

# By OpenSSL's name for the error, or the exception's. The first that matches counts.
_CAUSES: Final = {
    "UNSUPPORTED_PROTOCOL|VERSION_TOO_LOW|UNKNOWN_PROTOCOL|ALERT_PROTOCOL_VERSION": (
        "the client's TLS is too old; legacy_tls = true on the listener allows TLS 1.0 and 1.1"
    ),
    "NO_SHARED_|SIGNATURE_ALGORITHM|ALERT_HANDSHAKE_FAILURE|INSUFFICIENT_SECURITY": (
        "the client shares no cipher with the listener; old ones need an RSA certificate or legacy_tls"
    ),
    "CERTIFICATE_EXPIRED": "the certificate has expired, or the client's clock is wrong",
    "UNKNOWN_CA|CERTIFICATE": "the client does not trust the certificate, or expects another name in it",
    "WRONG_VERSION_NUMBER|HTTP_REQUEST|RECORD_LAYER": "the client spoke in the clear where TLS was expected",
    "Aborted|Timeout": "the client stayed silent; on an implicit TLS port, it may be set to use STARTTLS",
    "": "the client hung up; it may not trust the certificate, or may only be checking the port",
}


def log_tls_failure(client: str, error: OSError) -> None:
    name = getattr(error, "reason", None) or type(error).__name__
    cause = next(cause for pattern, cause in _CAUSES.items() if re.search(pattern, name))
    log.info("intake.tls_failed", client=client, cause=cause, error=str(error) or repr(error))


def log_early_tls(client: str) -> None:
    cause = 'the client began with TLS; set it to STARTTLS, or give it a listener with tls = "implicit"'
    log.info("intake.tls_failed", client=client, cause=cause)
