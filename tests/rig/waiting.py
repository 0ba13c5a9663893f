import time

DEADLINE = 60.0
SLOWNESS = 1  # Stretches every deadline, on an emulated machine.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 0.25


def wait_for(condition, what=None, timeout=DEADLINE, longest_pause=LONGEST_PAUSE):
    """Polls until `condition` returns something true, and returns that."""
    started = time.monotonic()
    while not (value := condition()):
        if not _pause(started, timeout, longest_pause):
            raise AssertionError(f"waited {timeout:g} s for {what or condition}")
    return value


def wait_equal(read, expected, timeout=DEADLINE):
    """Like `wait_for`, and a failure shows the last value."""
    started = time.monotonic()
    while (value := read()) != expected and _pause(started, timeout):
        pass
    assert value == expected, f"after {timeout:g} s: {value!r} != {expected!r}"


def _pause(started, timeout, longest=LONGEST_PAUSE):
    """False once the time is up. A long wait polls less often, to leave the cores to the rest."""
    if (waited := time.monotonic() - started) > timeout * SLOWNESS:
        return False
    time.sleep(min(max(SHORTEST_PAUSE, waited / 25), longest))
    return True
