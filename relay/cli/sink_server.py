"""The sink as a process of its own."""

import asyncio
import os
import secrets
import signal
from pathlib import Path

import click
import uvloop

from relay.admin.operations.opened_mail import opened
from relay.admin.private_files import write_whole
from relay.cli import output
from relay.core.units import Endpoint, format_time
from relay.log import log
from relay.sink.mail import Mail
from relay.sink.misbehaviour import Script
from relay.sink.server import Sink
from relay.store.captured import Caught


class Printer:
    def __init__(self, style: str, folder: Path | None) -> None:
        self._style, self._folder = style, folder
        self._count = 0

    def store(self, mail: Mail) -> Path | None:
        if self._folder is None:
            return None
        stamp = format_time(mail.time).replace(":", "").replace("-", "")
        path = self._folder / f"{stamp}-{secrets.token_hex(4)}.eml"
        envelope = f"Return-Path: <{mail.sender}>\r\n" + "".join(
            f"Delivered-To: {to}\r\n" for to in mail.recipients
        )
        write_whole(path, envelope.encode(errors="surrogateescape") + mail.raw)
        return path

    def show(self, mail: Mail, path: Path | None) -> None:
        self._count += 1
        if self._style == "none":
            return
        caught = Caught(self._count, mail.time, 0, mail.sender, mail.recipients, "", len(mail.raw))
        shown = opened(caught, mail.raw)
        if self._style == "json":
            output.print_json(shown)
            return
        envelope = f"{mail.sender or '<>'} -> {', '.join(mail.recipients)}"
        headline = f"{output.local(shown.time)}  {envelope}  {shown.subject}"
        output.say(f"{headline}  {path}" if path else headline, bold=self._style != "line")
        if self._style == "line":
            return
        text = mail.raw.decode(errors="replace") if self._style == "raw" else shown.text or shown.html or ""
        lines = text.expandtabs().splitlines()
        if self._style == "text":
            lines += [
                f"[{one.filename or one.content_type}, {output.size(one.size)}]"
                for one in shown.attachments or ()
            ]
        click.echo("".join(f"  {output.printable(line)}\n" for line in lines))


def serve(endpoint: Endpoint, script: Script | None, printer: Printer) -> None:
    """Until SIGTERM, SIGINT, or the end of whatever reads our output."""
    try:
        uvloop.run(_serve(endpoint, script, printer))
    finally:
        log.flush()


async def _serve(endpoint: Endpoint, script: Script | None, printer: Printer) -> None:
    ended = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, ended.set)
    closed: list[BrokenPipeError] = []

    def take(mail: Mail) -> None:
        try:
            printer.show(mail, printer.store(mail))
        except BrokenPipeError as error:
            closed.append(error)
            ended.set()

    sink = Sink(*endpoint, on_mail=take, keep=False, script=script)
    try:
        await sink.start()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        raise click.ClickException(
            f"cannot listen on {endpoint}: {why}. Choose another with --listen"
        ) from None
    output.note(f'Listening on {sink.address}. To send all mail here: [[routes]] hosts = ["{sink.address}"]')
    await ended.wait()
    await sink.stop()
    if closed:
        raise closed[0]
