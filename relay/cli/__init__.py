"""The command line."""

import atexit
import gc
import os
import sys
from pathlib import Path


def main() -> None:
    words, config = sys.argv[1:], os.environ.get("RELAY_CONFIG")
    if len(words) > 1 and words[0] in ("--config", "-c"):
        config, words = words[1], words[2:]
    elif words and words[0].startswith("--config="):
        config, words = words[0].partition("=")[2], words[1:]
    if words[:1] == ["sendmail"]:  # It has its own options, and must not wait for Click to be imported.
        from relay.cli.sendmail import command as sendmail

        sys.exit(sendmail.main(words[1:], Path(config) if config else None))

    from relay.cli.root import root

    atexit.register(gc.freeze)  # Python's last collection would take a tenth of a short command's time.
    root(prog_name="relay")
