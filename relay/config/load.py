"""From a TOML file and the environment to checked `Settings`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from relay.config import defaults
from relay.config.checks import check
from relay.config.environment import Environment, variables_for
from relay.config.errors import SettingsError, key_path
from relay.config.settings import Settings
from relay.config.tables import Raw, read_file, read_table
from relay.config.values import ascii_pattern


def load_settings(path: Path | None, environ: Mapping[str, str] = os.environ) -> Settings:
    """Without a path: the defaults, and whatever the environment says."""
    if path is None:
        return build_settings({}, Path.cwd(), environ)
    return build_settings(read_file(path), path.absolute().parent, environ)


def load_only(keys: Sequence[str], path: Path | None) -> Settings:
    """These top-level settings, and defaults for the rest, so that a mistake in another does not count."""
    raw = {key: value for key, value in (read_file(path) if path else {}).items() if key in keys}
    unasked = {} if "hostname" in keys else {"hostname": "unset"}  # Its default may need DNS.
    environ = {name: text for key in keys for name, text in variables_for(key, os.environ).items()}
    return build_settings(unasked | raw, path.absolute().parent if path else Path.cwd(), environ)


def build_settings(raw: Raw, folder: Path, environ: Mapping[str, str] | None = None) -> Settings:
    """`raw` is a settings file's content, and relative paths start at `folder`."""
    environment = Environment(environ or {})
    raw = {"data_dir": "relay-data"} | environment.over(raw, Settings)
    raw["classes"] = defaults.with_built_in_classes(raw.get("classes", {}))
    raw["destinations"] = defaults.with_built_in_destinations(_by_ascii_name(raw.get("destinations", {})))
    with environment.blamed():
        settings = read_table(Settings, raw, folder)
        routes = tuple(
            replace(route, name=route.name or (str(route.hosts[0]) if route.hosts else "mx"))
            for route in settings.routes
        )
        settings = replace(settings, routes=routes)
        check(settings)
    return settings


def _by_ascii_name(destinations: dict[str, Raw]) -> dict[str, Raw]:
    tables: dict[str, Raw] = {}
    for given, table in destinations.items():
        try:
            name = ascii_pattern(given)
            if name in tables:
                raise ValueError("is listed twice; case does not count")
        except ValueError as error:
            raise SettingsError(key_path("destinations", given), str(error)) from None
        tables[name] = table
    return tables
