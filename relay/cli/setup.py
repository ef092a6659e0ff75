"""Commands for setting a relay up."""

import os
import sys
from pathlib import Path
from typing import Final, Literal

import click
from click.shell_completion import get_completion_class

from relay.cli import output
from relay.cli.options import one_of
from relay.config.aliases import watched_aliases
from relay.config.checks import leaves, unknown_users
from relay.config.errors import nearest
from relay.config.load import load_settings
from relay.config.render import plain
from relay.config.values import Domain, MissingSecret, Secret

_LONGEST_TXT_STRING: Final = 255  # RFC 1035 §3.3


def txt_strings(value: str) -> str:
    """As a zone file has a TXT record's value."""
    starts = range(0, len(value), _LONGEST_TXT_STRING)
    return " ".join(f'"{value[at : at + _LONGEST_TXT_STRING]}"' for at in starts)


@click.command("check-config")
@click.option("--quiet", "-q", is_flag=True, help="Print only what is wrong.")
def check_config(quiet: bool) -> None:
    """Check the settings and their files, and print those in force.

    Secrets are left out. One that cannot be read is only a warning, as the relay starts without it.
    """
    import tomli_w

    from relay.delivery.loading import check_keys, load
    from relay.delivery.tls.contexts import server_contexts

    config = output.config_path()
    settings = load_settings(config)
    load(settings)
    check_keys(settings)
    server_contexts(settings.listeners)
    watched_aliases(settings)
    for where, value in leaves(settings):
        try:
            if isinstance(value, Secret):
                value.reveal()
        except MissingSecret as error:
            click.echo(output.printable(f"Warning: {where}: {error}"), err=True)
    for where, name in unknown_users(settings, settings.users):
        hint = f"; otherwise, {nearest(name, settings.users)}" if settings.users else ""
        text = f"Warning: {where}: {name!r} is not a user in this file, so it must be a stored one{hint}"
        click.echo(output.printable(text), err=True)
    if quiet:
        return
    if output.wants_json():
        output.print_json(plain(settings))
    else:
        click.echo(tomli_w.dumps(plain(settings)), nl=False)
        output.note(
            f"# {config} is valid." if config else "# No settings file was named: these are the defaults."
        )


@click.command("hash-password")
def hash_password() -> None:
    """Make a password_hash from the terminal or standard input."""
    from relay.core import passwords

    if sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        try:
            password = sys.stdin.buffer.readline().decode("utf-8-sig").rstrip("\r\n")
        except UnicodeError:
            raise click.UsageError("the password is not UTF-8 text, which SMTP AUTH needs") from None
    if not password:
        raise click.UsageError("the password is empty")
    digest = passwords.hash_password(password)
    if output.wants_json():
        output.print_json({"password_hash": digest})
    else:
        click.echo(digest)


@click.command("dkim-key")
@click.argument("domain")
@click.option("--selector", "-s", default="s1", show_default=True, help="Names this key among the domain's.")
@click.option(
    "--out", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Default: DOMAIN.SELECTOR.pem."
)
@click.option(
    "--type",
    "kind",
    type=one_of(["rsa", "ed25519"]),
    default="rsa",
    show_default=True,
    help="Many receivers can check only RSA.",
)
@click.option(
    "--bits", type=click.IntRange(1024, 4096), default=2048, show_default=True, help="Of an RSA key."
)
def dkim_key(
    domain: str, selector: str, out: Path | None, kind: Literal["rsa", "ed25519"], bits: int
) -> None:
    """Make a DKIM key, and print its DNS record and settings.

    A key that is already there is kept, and its record printed.
    """
    import tomli_w

    from relay.delivery import dkim

    try:
        domain, selector = str(Domain.read(domain)), str(Domain.read(selector))
    except ValueError:
        raise click.UsageError("the domain and the selector must be valid DNS names") from None
    path = (out or Path(f"{domain}.{selector}.pem")).absolute()
    is_new = not os.path.lexists(path)
    if is_new:
        key, record = dkim.generate_key(kind, bits)
        with open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
            file.write(key)
    else:
        try:
            record = dkim.dns_record(dkim.load_key(path))
        except ValueError as error:
            raise click.ClickException(output.printable(str(error))) from None
    name, setting = (
        f"{selector}._domainkey.{domain}",
        {"domain": domain, "selector": selector, "key": str(path)},
    )
    if output.wants_json():
        output.print_json(setting | {"name": name, "record": record})
        return
    output.say(f"Wrote the private key to {path}." if is_new else f"Kept the key that is already in {path}.")
    click.echo(f"\n1. Publish this DNS record:\n\n{name}. IN TXT {txt_strings(record)}\n")
    click.echo(f"2. Add this to the settings, and reload:\n\n[[dkim]]\n{tomli_w.dumps(setting)}")
    click.echo("3. Check it with `relay doctor`.")


@click.command()
@click.argument("shell", type=one_of(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands in a shell.

    For instance, in ~/.bashrc: eval "$(relay completion bash)"
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(
        completer(click.get_current_context().find_root().command, {}, "relay", "_RELAY_COMPLETE").source()
    )
