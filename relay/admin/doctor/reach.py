"""Whether mail can leave: the same connections that delivery makes, ended before any DATA."""

import asyncio
from collections.abc import Sequence
from typing import Final

import msgspec

from relay.admin.doctor.finding import Check, Finding
from relay.config.settings import Route, Source
from relay.config.values import MailHost
from relay.core.model import Cause, Outcome, Stage
from relay.core.replies.reply import Reply
from relay.delivery.connector import Connector
from relay.delivery.dialer import Dialer, Requirements
from relay.delivery.protocol import cleaned
from relay.delivery.target import Target
from relay.delivery.transaction import Connection

PATIENCE: Final = 15.0  # For each step. A person is waiting, unlike in delivery.
_LONGEST: Final = 3 * PATIENCE  # For all of a domain's hosts together.
_NO_REQUIREMENTS: Final = Requirements(0, international=False)
_NAME_ANOTHER: Final = "Name a domain that you send to with --to."


async def port_25(
    connector: Connector, domains: Sequence[str], port: int, source: Source | None, now: float
) -> Finding:
    """Tries the first of the domains that has a mail server elsewhere."""
    why = "No domain is known to try."
    for domain in domains:
        target = await connector.router.by_mx(domain, now, fresh=False)
        if not target.outcome:
            return await _reach_mx(Check("port_25", _from(domain, source)), connector, target, port, source)
        why = f"{target.outcome.reply}."
    return Check("port_25", _from(", ".join(domains), source).strip()).skipped(why, _NAME_ANOTHER)


async def _reach_mx(
    check: Check, connector: Connector, target: Target, port: int, source: Source | None
) -> Finding:
    blocked = f"Have your provider open outbound port {port}, or send through a provider with [[routes]]."
    try:
        async with asyncio.timeout(_LONGEST):
            result = await Dialer(connector, target, source, _NO_REQUIREMENTS, probe=True).connect()
    except TimeoutError:
        return check.fault(f"None of its mail servers answered on port {port} in time.", blocked)
    if isinstance(result, Connection):
        await result.close()
        return check.ok(f"{result.host} answers on port {port}.")
    if result.stage is Stage.DNS:
        return check.skipped(f"{result.reply}.", _NAME_ANOTHER)
    if result.cause is Cause.LOCAL:
        return check.fault(result.reply, _fix_for(result))
    if result.answered or result.stage is not Stage.CONNECT:
        return check.warning(
            f"Port {port} is open, but {result.host} would not go on: {result.reply}",
            "Act on that reply; try another domain with --to to see if it is only this one.",
        )
    return check.fault(result.reply, blocked)


async def route_host(
    connector: Connector, route: Route, host: MailHost, source: Source | None, known_address: str
) -> list[Finding]:
    """`known_address` is one of ours, to offer as a recipient. It may be empty."""
    subject = _from(f"{route.name} at {host}", source)
    check = Check("route", subject)
    target = connector.router.through(msgspec.structs.replace(route, hosts=(host,)), "")
    result = await Dialer(connector, target, source, _NO_REQUIREMENTS, probe=True).connect()
    if isinstance(result, Outcome):
        return [check.fault(result.reply, _fix_for(result))]
    try:
        bounces = await _takes_bounces(Check("null_sender", subject), result, route, known_address)
    finally:
        await result.close()
    return [
        check.ok(f"It takes the login of {route.username}." if route.username else "It answers."),
        bounces,
    ]


def _fix_for(outcome: Outcome) -> str:
    if outcome.cause is Cause.LOCAL:
        return "Mend the setting, secret or file that this names."
    if outcome.cause is Cause.TLS:
        return "Check the host's name and port, the route's tls, and delivery.ca_file."
    if outcome.stage is Stage.AUTH:
        return "Check the route's username and its password or oauth2, and that the account may use SMTP."
    return "Check the route's hosts and port, and that the firewall lets this machine reach them."


async def _takes_bounces(check: Check, connection: Connection, route: Route, known_address: str) -> Finding:
    sender = str(route.bounce_sender or "")
    stage, reply = await _offer(connection, sender, known_address)
    if reply and reply.code // 100 == 2:
        return check.ok(f"It takes <{sender}> at {stage.name}, so DSNs can go.")
    if not reply or reply.code // 100 != 5:
        return check.warning(f"It gave no verdict on <{sender}>: {reply or 'no answer'}", "Try again later.")
    if stage is Stage.RCPT:  # Some hosts save their refusal of a sender for this step.
        _, usual = await _offer(connection, str(route.rewrite_from or known_address), known_address)
        if not usual or usual.code // 100 != 2:
            return check.ok(f"It takes <{sender}> at MAIL. It takes no mail for {known_address} to try more.")
    return check.fault(
        f"It refuses <{sender}>, so DSNs cannot go this way: {reply}",
        "Set the route's bounce_sender to an address that the account may send as.",
    )


async def _offer(connection: Connection, sender: str, recipient: str) -> tuple[Stage, Reply | None]:
    """The last step that was taken, and its reply."""

    async def ask(command: str) -> Reply | None:
        connection.protocol.send(f"{command}\r\n".encode())
        return next(map(cleaned, await connection.protocol.receive(1, PATIENCE)), None)

    stage, reply = Stage.MAIL, await ask(f"MAIL FROM:<{sender}>")
    if recipient and reply and reply.code // 100 == 2:
        stage, reply = Stage.RCPT, await ask(f"RCPT TO:<{recipient}>")
    await ask("RSET")
    return stage, reply


def _from(subject: str, source: Source | None) -> str:
    return f"{subject} from {source.address}" if source else subject
