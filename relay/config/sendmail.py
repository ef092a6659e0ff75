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
    spool: Annotated[
        Path | None,
        doc("A folder for the mail that the relay cannot take. `sendmail -q` sends it.", "/var/spool/relay"),
    ] = None

    @property
    def tls_level(self) -> str:
        careful = self.username or self.ca_file or self.url.implicit_tls
        return self.tls or ("verified" if careful else "opportunistic")


def load_sendmail(config: Path | None, environ: Mapping[str, str] = os.environ) -> Sendmail:
    """The first that there is: RELAY_SENDMAIL_CONFIG, a listener in `config`, the usual file, the default.

    RELAY_SENDMAIL_URL overrides the URL.
    """
    url = environ.get("RELAY_SENDMAIL_URL")
    if path := _own_file(config, environ):
        settings = _read(path)
    else:
        settings = (
            Sendmail() if url else _for_listener(config if config and _may_read(config) else None, environ)
        )
    if url:
        try:
            given = SmtpUrl.read(url)
        except ValueError as error:
            raise SettingsError("RELAY_SENDMAIL_URL", str(error)) from None
        # Mail for some other relay, such as a developer's, must not leave by the machine's own later.
        is_other = path == USUAL_FILE and "url" in read_file(path) and given.endpoint != settings.url.endpoint
        settings = replace(settings, url=given, spool=None if is_other else settings.spool)
    if settings.url.username:
        password = Secret(settings.url.password) if settings.url.password else settings.password
        settings = replace(settings, username=settings.url.username, password=password)
    if bool(settings.username) != bool(settings.password):
        raise SettingsError("username", "a login needs a username and a password")
    if settings.spool and settings.password:
        settings.password.reveal()  # Whoever cannot log in must hear of it now, and not spool in vain.
    return settings


def find_spool(config: Path | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    path = _own_file(config, environ)
    return _read(path).spool if path else None


def password_source(settings: Sendmail, environ: Mapping[str, str] = os.environ) -> Path | None:
    """The file that holds the password. None if it comes from the environment."""
    password = settings.password
    if not password or password.env or "@" in environ.get("RELAY_SENDMAIL_URL", ""):
        return None
    return password.file or _own_file(None, environ)


def relay_file(config: Path | None) -> Path | None:
    """The relay's own settings. Cron and package scripts run mailq and newaliases without naming them."""
    usual = USUAL_FILE.with_name("relay.toml")
    return config or (usual if os.path.exists(usual) else None)


def _own_file(config: Path | None, environ: Mapping[str, str]) -> Path | None:
    """None if there is none, or if a listener in `config` outranks it."""
    if named := environ.get("RELAY_SENDMAIL_CONFIG"):
        return Path(named)
    if not os.path.exists(USUAL_FILE):
        return None
    if config and not environ.get("RELAY_SENDMAIL_URL") and _may_read(config):
        # Naming the machine's own relay must not switch its spool off.
        is_machines = config.absolute().parent == USUAL_FILE.parent
        return USUAL_FILE if is_machines and "spool" in read_file(USUAL_FILE) else None
    return USUAL_FILE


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
