"""Where the sendmail command hands its mail over. Any user may run it, so it has a file of its own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Final, Literal

from msgspec.structs import replace

from relay.config.environment import Environment, variables_for
from relay.config.errors import SettingsError
from relay.config.tables import Table, doc, read_file, read_table
from relay.config.values import Domain, Duration, Secret, SmtpUrl, reachable

USUAL_FILE: Final = Path("/etc/relay/sendmail.toml")


class Sendmail(Table, frozen=True, kw_only=True):
    url: Annotated[SmtpUrl, doc("The relay. `smtps://` is TLS from the first byte.")] = SmtpUrl.read(
        "smtp://127.0.0.1:2525"
    )
    username: Annotated[str | None, doc("For AUTH, if the URL has no login.", "servers")] = None
    password: Annotated[Secret | None, doc("For AUTH.")] = None
    tls: Annotated[
        Literal["off", "opportunistic", "verified"] | None,
        doc('Default: "verified" with a login, a ca_file or `smtps://`, else "opportunistic".', "verified"),
    ] = None
    ca_file: Annotated[Path | None, doc("Trusted roots. Default: the system's.", "ca.pem")] = None
    domain: Annotated[
        Domain | None,
        doc("Completes a bare name such as root. Default: the relay's hostname.", "example.com"),
    ] = None
    wait: Annotated[Duration, doc("How long to keep trying while the relay cannot take the mail.")] = (
        Duration(0)
    )

    @property
    def tls_level(self) -> str:
        careful = self.username or self.ca_file or self.url.implicit_tls
        return self.tls or ("verified" if careful else "opportunistic")


def load_sendmail(config: Path | None, environ: Mapping[str, str] = os.environ) -> Sendmail:
    """The first that there is: RELAY_SENDMAIL_CONFIG, a listener in `config`, the usual file, the default.

    RELAY_SENDMAIL_URL overrides the URL.
    """
    url = environ.get("RELAY_SENDMAIL_URL")
    if named := environ.get("RELAY_SENDMAIL_CONFIG"):
        settings = _read(Path(named))
    elif config and not url and _may_read(config):
        settings = _for_listener(config, environ)
    elif os.path.exists(USUAL_FILE):
        settings = _read(USUAL_FILE)
    else:
        settings = Sendmail() if url else _for_listener(None, environ)
    if url:
        try:
            settings = replace(settings, url=SmtpUrl.read(url))
        except ValueError as error:
            raise SettingsError("RELAY_SENDMAIL_URL", str(error)) from None
    if settings.url.username:
        password = Secret(settings.url.password) if settings.url.password else settings.password
        settings = replace(settings, username=settings.url.username, password=password)
    if bool(settings.username) != bool(settings.password):
        raise SettingsError("username", "a login needs a username and a password")
    return settings


def _read(path: Path) -> Sendmail:
    raw = read_file(path)
    try:
        return read_table(Sendmail, raw, path.absolute().parent)
    except SettingsError as error:
        raise SettingsError(str(path), str(error)) from None


def _may_read(path: Path) -> bool:
    """The relay's settings hold secrets, so most users may not. Any other trouble with them is an error."""
    try:
        path.open().close()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def _for_listener(config: Path | None, environ: Mapping[str, str]) -> Sendmail:
    """The first listener that trusts this machine. A mistake in the other settings stops no mail."""
    from relay.config.settings import Settings  # Only now, since it is slow to import.

    given = read_file(config) if config else {}
    raw = {"hostname": "unset", "listeners": given.get("listeners", [{}])}
    environment = Environment(variables_for("listeners", environ))
    with environment.blamed():
        listeners = read_table(Settings, environment.over(raw, Settings), Path()).listeners
    usable = {}
    for listener in listeners:
        endpoint = reachable(listener.address.endpoint)
        if endpoint.port and endpoint.host not in listener.proxy_from:
            usable[endpoint] = listener
    if not usable:
        raise SettingsError(
            "listeners", "none has a fixed port that sendmail can use; set RELAY_SENDMAIL_URL"
        )
    endpoint = max(usable, key=lambda one: one.host in usable[one].trusted_networks)
    implicit = usable[endpoint].tls == "implicit"
    # The mail stays on this machine, and the certificate is not for this address.
    return Sendmail(url=SmtpUrl(endpoint, implicit_tls=implicit), tls="opportunistic" if implicit else "off")
