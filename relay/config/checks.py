"""What settings must agree on, beyond each value's own form."""

import ipaddress
import re
from collections.abc import Collection, Iterator
from typing import Final
from urllib.parse import urlsplit

from relay.config.aliases import Aliases
from relay.config.errors import SettingsError, key_path, nearest
from relay.config.settings import Caps, Listener, Route, Settings, User
from relay.config.tables import Table, fields_of
from relay.config.values import Duration, MailPatterns, Networks, Patterns, Secret, Size
from relay.core.address import BadAddress, parse_domain
from relay.core.passwords import is_password_hash

_MAY_BE_ZERO: Final = re.compile(
    r"stop_timeout|limits\.min_free_disk|delivery\.(doubt|timeouts\.idle)|retention\..*|.*\.delay_notice"
)
_DOMAIN_PATTERN: Final = re.compile(r"[\w*?-][\w*?.-]*|\[[\w:.]+\]")
_ADDRESS_PATTERN: Final = re.compile(rf"[^\s,<]+@(?:{_DOMAIN_PATTERN.pattern})|[\w?.+-]*\*[\w*?.+-]*|")
_NEEDED_FIELDS: Final = ("From", "Content-Type", "Content-Transfer-Encoding")
_FIELD_NAME: Final = re.compile(r"[!-9;-~]+")


def check(settings: Settings) -> None:
    Aliases(settings.aliases)
    for where, value in leaves(settings):
        if isinstance(value, Duration | Size) and not value and not _MAY_BE_ZERO.fullmatch(where):
            raise SettingsError(where, "must be more than zero")
        if isinstance(value, MailPatterns):
            _check_patterns(value, where)
    _check_classes(settings)
    _check_users(settings)
    _check_destinations(settings)
    _check_public(settings)
    for n, listener in enumerate(settings.listeners):
        _check_listener(listener, f"listeners[{n}]")
    warm_ups = {source.address: source.warm_up for source in settings.sources}
    for n, source in enumerate(settings.sources):
        if source.warm_up != warm_ups[source.address]:
            raise SettingsError(f"sources[{n}].address", "is listed twice; use weight to give it more mail")
    for n, route in enumerate(settings.routes):
        _check_route(route, f"routes[{n}]", settings)
    for n, rule in enumerate(settings.rules):
        if name := next((name for name in rule.headers if not _FIELD_NAME.fullmatch(name)), None):
            raise SettingsError(
                f"rules[{n}].headers", f"{name!r} is not a header's name; leave out any colon"
            )
    urls = [hook.url for hook in settings.webhooks]
    for n, url in enumerate(urls):
        check_url(url, f"webhooks[{n}].url")
        if url in urls[:n]:
            raise SettingsError(f"webhooks[{n}].url", "is listed twice")
    if settings.store.lease < 1:
        raise SettingsError("store.lease", "must be at least a second")


def leaves(value: object, where: str = "") -> Iterator[tuple[str, object]]:
    """Every single value in a table, with its key's path."""
    if isinstance(value, Table):
        value = {key: getattr(value, field.name) for key, field in fields_of(type(value)).items()}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, key_path(where, key))
    elif type(value) is tuple:
        for n, item in enumerate(value):
            yield from leaves(item, f"{where}[{n}]" if isinstance(item, Table) else where)
    else:
        yield where, value


def _check_patterns(patterns: MailPatterns, where: str) -> None:
    """One that can never match would quietly send mail another way."""
    form, advice = _ADDRESS_PATTERN, 'an address; write each like "ana@example.com" or "*@example.com"'
    if where.endswith("_domains"):
        form, advice = _DOMAIN_PATTERN, 'a domain; write each like "example.com" or "*.example.com"'
    for pattern in patterns.patterns:
        if not form.fullmatch(pattern):
            raise SettingsError(where, f"{pattern!r} cannot match {advice}")


def _unknown_in(patterns: Patterns | None, known: Collection[str]) -> list[str]:
    exact = [name for name in patterns.patterns if not set(name) & set("*?")] if patterns else []
    return [name for name in exact if name.lower() not in map(str.lower, known)]


def unknown_users(settings: Settings, known: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each setting that names a user who is not known, with that name. The user may be made later."""
    for n, route in enumerate(settings.routes):
        yield from ((f"routes[{n}].users", name) for name in _unknown_in(route.users, known))
    for n, rule in enumerate(settings.rules):
        yield from ((f"rules[{n}].users", name) for name in _unknown_in(rule.users, known))
    for n, hook in enumerate(settings.webhooks):  # A webhook takes no patterns, and minds case.
        yield from ((f"webhooks[{n}].users", name) for name in hook.users if name not in known)


def _check_known(kind: str, names: Patterns | str | None, known: Collection[str], where: str) -> None:
    if isinstance(names, Patterns):
        unknown = _unknown_in(names, known)
    else:
        unknown = [names] if names is not None and names not in known else []
    if unknown:
        raise SettingsError(where, f"there is no {kind} {unknown[0]!r}; {nearest(unknown[0], known)}")


def _check_users(settings: Settings) -> None:
    tokens = {"http.token": settings.http.token, "http.metrics_token": settings.http.metrics_token}
    for name, user in settings.users.items():
        where = key_path("users", name)
        _check_name(name, where)
        check_user(user, where, settings)
        if not (user.password_hash or user.token):
            raise SettingsError(where, "needs a password_hash, a token or both")
        given = user.password_hash
        if given and not (given.file or given.env) and not is_password_hash(given.reveal()):
            raise SettingsError(
                f"{where}.password_hash", "is not a hash; make one with `relay hash-password`"
            )
        tokens[f"{where}.token"] = user.token
    owners: dict[Secret, str] = {}
    for where, token in tokens.items():
        if token and owners.setdefault(token, where) != where:
            raise SettingsError(where, f"is the same as {owners[token]}; each needs a token of its own")


def check_user(user: User, where: str, settings: Settings) -> None:
    """What a user in the file and a stored one must both keep to."""
    if user.sender_domains:
        _check_patterns(user.sender_domains, key_path(where, "sender_domains"))
    _check_known("class", user.mail_class, settings.classes, key_path(where, "class"))
    for name in user.classes:
        _check_known("class", name, settings.classes, key_path(where, "classes"))
    if user.classes and user.mail_class not in (None, *user.classes):
        raise SettingsError(key_path(where, "class"), "must be one of the user's classes")


def _check_name(name: str, where: str) -> None:
    if not re.fullmatch(r"\S{1,128}", name) or not name.isprintable():
        raise SettingsError(where, "a name has 1 to 128 characters and no spaces")


def check_url(url: str, where: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SettingsError(where, "must be a URL that starts with https:// or http://")


def _check_classes(settings: Settings) -> None:
    for name in settings.classes:
        if not re.fullmatch(r"[a-z0-9_-]{1,64}", name):
            raise SettingsError(key_path("classes", name), "a name has lower-case letters, digits, - and _")
    for n, listener in enumerate(settings.listeners):
        _check_known("class", listener.mail_class, settings.classes, f"listeners[{n}].class")
    for n, rule in enumerate(settings.rules):
        _check_known("class", rule.mail_class, settings.classes, f"rules[{n}].class")


def _check_destinations(settings: Settings) -> None:
    for name in settings.destinations:
        try:
            if name != "*" and not (name.startswith("mx:") and _DOMAIN_PATTERN.fullmatch(name[3:])):
                parse_domain(name)
        except BadAddress:
            raise SettingsError(
                key_path("destinations", name), 'must be "*", one domain, or like "mx:*.example.com"'
            ) from None


def _check_public(settings: Settings) -> None:
    url, endpoint = settings.public.url, settings.public.address.endpoint
    if url is not None:
        check_url(url, "public.url")
        if not re.fullmatch(r"[\w:/.~%\[\]-]{1,200}", url, re.ASCII):  # It goes into a header field.
            raise SettingsError("public.url", "must be plain ASCII, with no login, query or space")
    elif settings.unsubscribe.classes:
        raise SettingsError("public.url", "is required with unsubscribe.classes, for the links")
    if endpoint and endpoint.port and endpoint == settings.http.address.endpoint:
        raise SettingsError("public.address", "must differ from http.address, which is not for the internet")
    for name in settings.unsubscribe.classes:
        _check_known("class", name, settings.classes, "unsubscribe.classes")
    for n, route in enumerate(settings.routes):
        if route.feedback and route.feedback.signing_key and route.feedback.provider == "postmark":
            raise SettingsError(f"routes[{n}].feedback.signing_key", "cannot be used: Postmark signs nothing")


def _check_listener(listener: Listener, where: str) -> None:
    if listener.tls != "off" and not listener.certificate:
        raise SettingsError(f"{where}.certificate", f'is required with tls = "{listener.tls}"')
    if listener.tls == "off" and listener.certificate:
        raise SettingsError(f"{where}.tls", 'must be "starttls" or "implicit" for the certificate to be used')
    if listener.tls == "off" and listener.legacy_tls:
        raise SettingsError(f"{where}.tls", 'must be "starttls" or "implicit" for legacy_tls to apply')
    _refuse_open_relay(listener.trusted_networks, f"{where}.trusted_networks")
    _refuse_open_relay(listener.proxy_from, f"{where}.proxy_from")  # A balancer can claim any address.


def _refuse_open_relay(networks: Networks, where: str) -> None:
    """No organisation has more public addresses than a /8, or a /16 of IPv6, however they are listed."""
    fours = [n for n in networks.networks if isinstance(n, ipaddress.IPv4Network)]
    sixes = [n for n in networks.networks if isinstance(n, ipaddress.IPv6Network)]
    own_fours = [ipaddress.IPv4Network(n) for n in ("10.0.0.0/8", "127.0.0.0/8", "100.64.0.0/10")]
    own_sixes = [ipaddress.IPv6Network(n) for n in ("fc00::/7", "fe80::/10")]
    if (
        sum(n.num_addresses for n in fours if not any(map(n.subnet_of, own_fours))) > 2**25 - 1
        or sum(n.num_addresses for n in sixes if not any(map(n.subnet_of, own_sixes))) > 2**112
    ):
        raise SettingsError(
            where,
            "covers much of the internet, which makes an open relay; list your own networks, or use [users]",
        )


def _check_route_by_mx(route: Route, where: str) -> None:
    """A key that would be ignored is refused."""
    for name in (
        "hosts",
        "username",
        "password",
        "oauth2",
        "implicit_tls",
        "certificate",
        "on_reject",
        "feedback",
    ):
        if getattr(route, name) not in (None, ()):
            raise SettingsError(f"{where}.{name}", "cannot be used with mx = true, which has no fixed hosts")
    for name in ("tls", *fields_of(Caps)):
        if getattr(route, name) is not None:
            raise SettingsError(f"{where}.{name}", "belongs in [destinations] for mail that goes by MX")


def _check_route(route: Route, where: str, settings: Settings) -> None:
    if route.mx:
        _check_route_by_mx(route, where)
    elif not route.hosts:
        raise SettingsError(f"{where}.hosts", "is required, unless the route has mx = true")
    names = [other.name for other in settings.routes]
    _check_name(route.name, f"{where}.name")
    if names.count(route.name) > 1:
        raise SettingsError(f"{where}.name", f"two routes are called {route.name!r}; give each its own name")
    if bool(route.username) != bool(route.password or route.oauth2) or (route.password and route.oauth2):
        raise SettingsError(where, "a login needs a username, and either a password or [routes.oauth2]")
    if route.oauth2:
        check_url(route.oauth2.token_url, f"{where}.oauth2.token_url")
    for address in route.sources:
        if address not in (known := [source.address for source in settings.sources]):
            raise SettingsError(
                f"{where}.sources", f"{address} is not in [[sources]]; {nearest(address, known)}"
            )
    for name, value in route.headers.items():
        if not _FIELD_NAME.fullmatch(name) or not value.isprintable():
            raise SettingsError(f"{where}.headers", f"{name!r} needs a plain name and a value on one line")
    for name in route.remove_headers.patterns:
        if not _FIELD_NAME.fullmatch(name):
            raise SettingsError(
                f"{where}.remove_headers", f"{name!r} is not a header's name; leave out any colon"
            )
    if needed := next((name for name in _NEEDED_FIELDS if name in route.remove_headers), None):
        raise SettingsError(f"{where}.remove_headers", f"would remove {needed}, which mail cannot do without")
    if route.key and not route.certificate:
        raise SettingsError(f"{where}.certificate", "is required with a key")
    if route.fallback == route.name:
        raise SettingsError(f"{where}.fallback", "must name another route")
    _check_known("route", route.fallback, names, f"{where}.fallback")
    _check_known("class", route.classes, settings.classes, f"{where}.classes")
