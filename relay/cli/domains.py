"""`relay domains`."""

from collections.abc import Sequence

import click

from relay.admin.operations import catalog
from relay.admin.operations.requests import ListDomains, NameDomain, PutDomain
from relay.admin.operations.results import Domain
from relay.cli import output
from relay.cli.link import Link
from relay.cli.listing import PAGE, print_pages
from relay.cli.options import limit_option, most_shown
from relay.cli.setup import txt_strings


@click.group()
def domains() -> None:
    """Register sending domains, and check their DNS records."""


@domains.command("list")
@click.argument("search", default="")
@click.option("--user", help="Only this user's.")
@click.option("--unverified", is_flag=True, help="Only those whose key is not published.")
@limit_option
def list_domains(search: str, user: str | None, unverified: bool, limit: int | None) -> None:
    """All registered domains, or those whose name has SEARCH in it."""
    most = most_shown(limit)
    request = ListDomains(search=search, user=user, unverified=unverified, limit=min(most, PAGE))
    pages = Link().pages(catalog.DOMAINS, request)
    print_pages(
        pages, lambda page: page.domains, _print_domains, most=most, if_none="There is no such domain."
    )


def _print_domains(found: Sequence[Domain], _: object) -> None:
    rows = [(one.domain, one.user or "", one.return_path or "", _state(one)) for one in found]
    output.table(("Domain", "User", "Return path", "State"), rows)


def _state(domain: Domain) -> str:
    if not domain.verified:
        return "not verified: its mail waits until the DKIM record is published"
    if domain.key_error:
        return f"its mail waits for its key: {domain.key_error}"
    return "verified; the new key takes over once its record is published" if domain.rotating else "verified"


def _print_domain(domain: Domain) -> None:
    """As the lines of a zone file, with all else in comments."""
    if output.wants_json():
        output.print_json(domain)
        return
    output.say(
        f"; {domain.domain}{f' of {domain.user}' if domain.user else ''} is {_state(domain)}.", bold=True
    )
    for record in domain.records:
        state = "published" if record.published else "not published"
        until = f", and needed until {output.local(record.needed_until)}" if record.needed_until else ""
        output.say(f"; {record.purpose}: {state}{until}. {record.problem}".rstrip())
        value = txt_strings(record.value) if record.type == "TXT" else f"{record.value}."
        output.say(f"{record.name}. IN {record.type} {value}")


@domains.command()
@click.argument("domain")
def show(domain: str) -> None:
    """One domain, with the DNS records to publish."""
    _print_domain(Link().call(catalog.DOMAIN, NameDomain(domain=domain)))


@domains.command("set")
@click.argument("domain")
@click.option("--user", help="Whose it is. Default: the operator's own.")
@click.option("--return-path", metavar="HOST", help="A subdomain for its bounces; '' for none.")
def set_domain(domain: str, user: str | None, return_path: str | None) -> None:
    """Register a domain, or change one, and print the DNS records to publish."""
    request = PutDomain(domain=domain, user=user, return_path=return_path)
    _print_domain(Link(may_create=True).call(catalog.PUT_DOMAIN, request))


@domains.command()
@click.argument("domain")
def verify(domain: str) -> None:
    """Check a domain's DNS now. The exit code is 1 unless its key is published."""
    _print_domain(found := Link().call(catalog.VERIFY_DOMAIN, NameDomain(domain=domain)))
    if not found.verified:
        raise click.exceptions.Exit(1)


@domains.command()
@click.argument("domain")
def rotate(domain: str) -> None:
    """Make a new key. The old one signs until the new one is published."""
    _print_domain(Link().call(catalog.ROTATE_KEY, NameDomain(domain=domain)))


@domains.command()
@click.argument("domain")
def remove(domain: str) -> None:
    """Remove a domain and its keys."""
    done = Link().call(catalog.REMOVE_DOMAIN, NameDomain(domain=domain))
    output.report(done, f"Removed {done.domain} and its keys. Its DNS records can go in a week.")
