#!/usr/bin/env python3
"""Write the example settings and the manual's tables. Run it in .venv after changing a setting."""

import re
from pathlib import Path

from relay.config.reference import example_file, provider_table, reference_tables
from relay.config.sendmail import Sendmail
from relay.config.settings import Settings

ROOT = Path(__file__).resolve().parent.parent


def with_tables(page: str) -> str:
    """A page has a pair of comments around each place that is generated."""
    tables = {
        "settings": reference_tables(Settings),
        "sendmail": reference_tables(Sendmail),
        "providers": provider_table(),
    }
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{tables[found[2]]}\n{found[3]}",
        page,
        flags=re.DOTALL,
    )


def generated() -> dict[Path, str]:
    pages = [ROOT / "docs" / name for name in ("settings.md", "sendmail.md")]
    files = {page: with_tables(page.read_text("utf-8")) for page in pages}
    return files | {ROOT / "config" / "relay.example.toml": example_file()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
