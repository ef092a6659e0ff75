"""`relay users` and `relay audit`."""

from collections.abc import Sequence
from typing import Any

import click
import msgspec

from relay.admin.operations import catalog
from relay.admin.operations import requests as asks
from relay.admin.operations.problems import Problem
from relay.admin.operations.results import AuditEntry, User
from relay.cli import output
from relay.cli.link import Link
from relay.cli.listing import PAGE, print_pages
from relay.cli.options import limit_option, most_shown, one_of
from relay.cli.output import counted
from relay.core.model import EventType


@click.group()
def users() -> None:
    """Make, change and suspend users, and give them tokens."""


@users.command("list")
@click.argument("search", default="")
@click.option("--suspended", is_flag=True, help="Only those that are suspended.")
@limit_option
def list_users(search: str, suspended: bool, limit: int | None) -> None:
    """All users, or those whose name has SEARCH in it."""
    most = most_shown(limit)
    pages = Link().pages(
        catalog.USERS, asks.ListUsers(search=search, suspended=suspended, limit=min(most, PAGE))
    )
    print_pages(pages, lambda page: page.users, _print_users, most=most, if_none="There is no such user.")


def _print_users(found: Sequence[User], _: object) -> None:
    rows = [
        (
            one.name,
            "suspended" if one.suspended else "ok",
            "the file" * one.in_file,
            _rates(one),
            _domains(one),
        )
        for one in found
    ]
    output.table(("User", "State", "From", "Rate", "Sends as"), rows, cut=True)


def _rates(user: User) -> str:
    used = {quota.rate: f" ({quota.used:,} used)" for quota in user.quotas}
    return ", ".join(rate + used.get(rate, "") for rate in user.rate)


def _domains(user: User) -> str:
    others = ["any domain that is no other user's"] if user.sender_domains is None else user.sender_domains
    return ", ".join([*user.domains, *others]) or "no domain yet"


def _print_user(user: User) -> None:
    if output.wants_json():
        output.print_json(user)
        return
    state, hook = "ok", user.webhook
    if stop := user.suspension:
        state = f"suspended since {output.local(stop.since)}" + (f": {stop.reason}" if stop.reason else "")
    output.fields({
        "User": user.name + ", from the settings file" * user.in_file,
        "State": state,
        "Sends as": _domains(user),
        "Class": user.mail_class or "",
        "May ask for": ", ".join(user.classes),
        "Rate": _rates(user),
        "Suspends at": ", ".join(f"{share:.2%} {what}" for what, share in (user.suspend_at or {}).items()),
        "Webhook": hook.url + (f" ({hook.error})" if hook.error else "") if hook else "",
    })  # fmt: skip
    if user.tokens:
        output.say()
        output.table(
            ("Token", "Made", "Label"), [(t.id, output.local(t.created), t.label) for t in user.tokens]
        )


@users.command()
@click.argument("name")
def show(name: str) -> None:
    """One user, with its quotas and tokens."""
    _print_user(Link().call(catalog.USER, asks.ShowUser(name=name)))


@users.command("set")
@click.argument("name")
@click.option("--sender-domains", metavar="LIST", help="Domains to send as, beside its registered ones.")
@click.option("--class", "mail_class", metavar="CLASS", help="The class of mail that names none.")
@click.option("--classes", metavar="LIST", help="The classes that it may ask for.")
@click.option("--rate", metavar="LIST", help="Like 1000/h,5000/d.")
@click.option("--suspend-at", metavar="LIST", help="Like bounces=0.1,complaints=0.005.")
def set_user(name: str, **options: str | None) -> None:
    """Make a user, or change what is given of one. A list has commas, and '' clears a setting."""
    link, fields = Link(may_create=True), dict[str, Any]()
    try:
        user = link.call(catalog.USER, asks.ShowUser(name=name))
        fields = {key: getattr(user, key) for key in options}
    except Problem as problem:
        if problem.status != 404:
            raise
    for key, text in options.items():
        if text is not None:
            words = text.replace(",", " ").split()
            fields[key] = text if key == "mail_class" else _shares(words) if key == "suspend_at" else words
    request = asks.PutUser(name=name, **{key: value for key, value in fields.items() if value})
    _print_user(link.call(catalog.PUT_USER, request))


def _shares(words: list[str]) -> dict[str, float]:
    try:
        return {what: float(share) for what, _, share in (word.partition("=") for word in words)}
    except ValueError:
        raise click.BadParameter(
            "write it like bounces=0.1,complaints=0.005", param_hint="--suspend-at"
        ) from None


@users.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a user with its tokens, domains and keys, and cancel its waiting mail."""
    done = Link().call(catalog.REMOVE_USER, asks.NameUser(name=name))
    domains, mail = counted(len(done.domains), "domain"), counted(done.cancelled, "waiting recipient")
    output.report(done, f"Removed {name} and {domains}, and cancelled {mail}.")


@users.command()
@click.argument("name")
@click.option("--reason", default="", help="Why. The user can see it.")
def suspend(name: str, reason: str) -> None:
    """Refuse a user's new mail, and keep its waiting mail where it is."""
    done = Link().call(catalog.SUSPEND_USER, asks.SuspendUser(name=name, reason=reason))
    output.report(done, f"{name} is suspended. See its waiting mail with `relay queue list --user {name}`.")


@users.command()
@click.argument("name")
def resume(name: str) -> None:
    """End a user's suspension, and let its waiting mail go."""
    output.report(Link().call(catalog.RESUME_USER, asks.NameUser(name=name)), f"{name} may send again.")


@users.group()
def tokens() -> None:
    """Give a user a token, or take one away."""


@tokens.command("add")
@click.argument("name")
@click.option("--label", default="", help="What it is for.")
def add_token(name: str, label: str) -> None:
    """Print a new token. It is a bearer token and an SMTP password, and is shown only now."""
    made = Link().call(catalog.ADD_TOKEN, asks.AddToken(name=name, label=label))
    output.report(made, made.token)
    output.note(f"Its id is {made.id}. The token itself cannot be shown again.")


@tokens.command("remove")
@click.argument("name")
@click.argument("token_id", metavar="ID")
def remove_token(name: str, token_id: str) -> None:
    """End a token, on open connections too."""
    done = Link().call(catalog.REMOVE_TOKEN, asks.RemoveToken(name=name, id=token_id))
    output.report(done, f"Removed it. {name} has {counted(len(done.tokens), 'token')} left.")


@users.group()
def webhook() -> None:
    """Send a user its own events."""


@webhook.command("set")
@click.argument("name")
@click.argument("url")
@click.option(
    "--event", "events", type=one_of(EventType), multiple=True, metavar="TYPE", help="Default: all."
)
def set_webhook(name: str, url: str, events: tuple[str, ...]) -> None:
    """Give a user a webhook, or change it. A new one's secret is shown only now."""
    request = asks.PutWebhook(name=name, url=url, events=tuple(map(EventType, events)))
    done = Link().call(catalog.PUT_WEBHOOK, request)
    output.report(done, done.secret or "Changed it. Its secret is the same.")


@webhook.command("remove")
@click.argument("name")
def remove_webhook(name: str) -> None:
    """Stop sending a user its events."""
    output.report(
        Link().call(catalog.REMOVE_WEBHOOK, asks.NameUser(name=name)), f"{name} has no webhook now."
    )


@click.command()
@click.argument("search", default="")
@limit_option
def audit(search: str, limit: int | None) -> None:
    """Show who changed what, newest first."""
    most = most_shown(limit)
    pages = Link().pages(catalog.AUDIT, asks.ListAudit(search=search, limit=min(most, PAGE)))
    print_pages(
        pages, lambda page: page.entries, _print_entries, most=most, if_none="There is no such change."
    )


def _print_entries(entries: Sequence[AuditEntry], _: object) -> None:
    rows = [
        (
            output.local(one.time), one.by, f"{one.via} {one.client}".strip(), one.operation,
            "unfinished" if one.status is None else "done" if one.status < 300 else f"refused ({one.status})",
            msgspec.json.encode(one.request).decode(),
        )
        for one in entries
    ]  # fmt: skip
    output.table(("Time", "By", "Via", "Operation", "Result", "Request"), rows)
