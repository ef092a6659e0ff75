"""The `relay` command: finding a subcommand, the options that all of them take, and how they fail."""

import importlib
import io
import sys
import traceback
from pathlib import Path
from typing import Any, Final

import click

from relay.cli.output import JSON, printable

# Each module is imported only when its command is wanted.
_SECTIONS: Final = {
    "Run": {
        "run": "running", "drain": "condition", "check-config": "setup", "backup": "backup", "store": "store",
    },
    "Look and act": {
        "status": "condition", "queue": "queue", "destinations": "destinations", "sources": "sources",
        "suppressions": "suppressions", "events": "events", "report": "report",
    },
    "Customers": {"users": "users", "domains": "domains", "audit": "users"},
    "Try things": {"send": "trying", "sink": "trying", "classify": "rules", "schedule": "rules"},
    "Set up": {"doctor": "doctor", "dkim-key": "setup", "hash-password": "setup", "completion": "setup"},
}  # fmt: skip
_MODULES: Final = {name: module for section in _SECTIONS.values() for name, module in section.items()}
_CONFIG: Final = click.Path(dir_okay=False, readable=False, path_type=Path)


class BadSettings(click.ClickException):
    exit_code = 2


def _note_json(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        context.meta[JSON] = True


def _note_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path:
        context.find_root().params["config"] = path


def _add_shared_options(command: click.Command) -> None:
    """So that they may also come after the command's name."""
    taken = {name for parameter in command.params for name in parameter.opts}
    if "--json" not in taken:
        text = "Print one JSON object a line."
        command.params.append(
            click.Option(["--json"], is_flag=True, expose_value=False, callback=_note_json, help=text)
        )
    if "--config" not in taken:
        command.params.append(
            click.Option(["--config"], type=_CONFIG, expose_value=False, callback=_note_config, hidden=True)
        )
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _add_shared_options(subcommand)


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"relay.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        _add_shared_options(command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not (ctx.resilient_parsing or args[0].startswith("-")):
            from relay.config.errors import nearest

            ctx.fail(f"there is no command {args[0]!r}; {nearest(args[0], _MODULES)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in section}
            rows = [(f"{name:13}", one.get_short_help_str(80)) for name, one in commands.items() if one]
            if "send" in section:
                rows.append(("sendmail", "Submit standard input, as sendmail(1) does."))
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()  # Here, where Click keeps a closed pipe quiet.
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError, EOFError):
            raise
        except Exception as error:
            raise _explained(error) from None
        return result


def _explained(error: Exception) -> click.ClickException:
    from relay.admin.operations.problems import Problem
    from relay.config.errors import SettingsError
    from relay.store.database import StoreError

    text = printable(str(error))
    if isinstance(error, SettingsError) or (
        isinstance(error, Problem) and error.status == 422 and not error.failure.refused
    ):
        return BadSettings(text)
    if isinstance(error, UnicodeEncodeError):
        return BadSettings("an argument is not valid text in this terminal's encoding")
    if isinstance(error, OSError) and error.strerror:
        text = printable(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    elif not isinstance(error, Problem | StoreError):
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"a fault in the relay: {printable(repr(error))} at {Path(where.filename).name}:{where.lineno}"
    return click.ClickException(text)


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--config",
    "-c",
    type=_CONFIG,
    envvar="RELAY_CONFIG",
    help="The settings file. Default: $RELAY_CONFIG, else none.",
)
@click.option(
    "--dev", is_flag=True, help="Use the queue of `run --dev`, even if a real relay is running too."
)
@click.version_option(package_name="relay-mta", message="relay %(version)s")
def root(config: Path | None, dev: bool) -> None:
    """An outbound SMTP relay that never loses mail and says what became of it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


_add_shared_options(root)
