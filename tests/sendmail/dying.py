"""`python dying.py N ARGUMENT...` is sendmail, killed just before its Nth call that has an outside effect."""

import itertools
import os
import signal
import sys

from relay.cli.sendmail.command import main

EFFECTS = {"sendall", "pwrite", "utime", "fsync", "unlink", "rename", "fchmod", "writelines", "flush"}
calls = itertools.count(1)


def count(_, event, function):
    if event == "c_call" and function.__name__ in EFFECTS and next(calls) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.setprofile(count)
    status = main(sys.argv[2:], None)
    sys.setprofile(None)
    sys.exit(status)
