"""The engine's parent: it holds a signal to stop back until the engine has drained."""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import psutil

from kvlink_sidecar.run import tether

log = logging.getLogger(__name__)

STOPS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
PASSED_ON = signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
# Signals this close are one request: `timeout` signals the process and then its group, and systemd
# can follow SIGTERM with SIGHUP.
ECHO = 0.2
LEFTOVER_PATIENCE = 2.0
_DRAINED = 0  # In the pipe of events, whose other bytes are signal numbers.


def supervise(command: Sequence[str], drain: Callable[[], None]) -> NoReturn:
    events, post = os.pipe()
    os.set_blocking(post, False)
    signal.set_wakeup_fd(post)
    heeded = (s for s in (*STOPS, *PASSED_ON) if signal.getsignal(s) != signal.SIG_IGN)  # nohup
    for signum in signal.SIGCHLD, *heeded:
        signal.signal(signum, lambda *_: None)
    tether.prctl(tether.SET_CHILD_SUBREAPER, 1)  # The engine's orphans become our children.
    # In a session of its own, so that a signal to our group, such as Ctrl-C, reaches only us.
    tethered = [sys.executable, "-I", "-S", tether.__file__, str(os.getpid()), *command]
    child = subprocess.Popen(tethered, start_new_session=True)

    def drain_and_tell() -> None:
        try:
            drain()
        finally:
            os.write(post, bytes([_DRAINED]))

    held, asked_at = 0, None
    while (code := _reap(child.pid)) is None:
        # All that wait, so that a slow machine does not turn an echo into a second signal.
        waiting, now = os.read(events, 256), time.monotonic()
        for event in waiting:
            if event in PASSED_ON:
                os.kill(child.pid, event)
            elif event in STOPS and asked_at is None:
                held, asked_at = event, now
                threading.Thread(target=drain_and_tell, daemon=True).start()
            elif event in STOPS and now - (asked_at or 0) > ECHO:
                os.kill(child.pid, event)
                held = 0
            elif event == _DRAINED and held:
                os.kill(child.pid, held)
                held = 0
    _end_leftovers()
    if asked_at is None and not code and not any(word.startswith("--help") for word in command):
        log.error("the engine has ended unasked: see its log above, and `kvlink events`")
        code = 1  # vLLM exits with 0 when a worker has died.
    _exit_with(code)


def _reap(child: int) -> int | None:
    """Collects all that have ended. Returns the child's code, if it is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _end_leftovers() -> None:
    """SIGTERM comes first, since one of vLLM's processes removes its shared memory as it ends."""
    for signum in signal.SIGTERM, signal.SIGKILL:
        leftovers = psutil.Process().children(recursive=True)
        for process in leftovers:
            with suppress(psutil.Error):
                process.send_signal(signum)
        _, alive = psutil.wait_procs(leftovers, LEFTOVER_PATIENCE)
    if alive:
        log.warning("cannot end the engine's processes %s", [process.pid for process in alive])


def _exit_with(code: int) -> NoReturn:
    """A negative code is a signal. Python's own exit could wait for a drain's call to end."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(128 - code if code < 0 else code)  # A container's first process survives that signal.
