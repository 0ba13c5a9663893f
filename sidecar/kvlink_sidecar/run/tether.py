"""As a script, it becomes a command that gets SIGTERM if its parent is killed.

Popen's `preexec_fn` could do that, but it is not safe in a process that has gRPC's threads.
"""

import ctypes
import os
import signal
import sys

# From prctl(2).
SET_PDEATHSIG, SET_CHILD_SUBREAPER = 1, 36


def prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


if __name__ == "__main__":
    _, parent, *command = sys.argv
    prctl(SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != int(parent):
        sys.exit("kvlink run has ended")
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]!r}: {error.strerror}")
