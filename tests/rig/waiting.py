import time

DEADLINE = 60.0


def wait_for(condition, what=None, timeout=DEADLINE):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what or condition}")
        time.sleep(0.02)
    return value


def wait_equal(read, expected, timeout=DEADLINE):
    """Like `wait_for`, and a failure shows the last value."""
    deadline = time.monotonic() + timeout
    while (value := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.02)
    assert value == expected, f"after {timeout:g} s: {value!r} != {expected!r}"
