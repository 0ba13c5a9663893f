import time


def cpu_seconds(pid):
    """Of all of a process's threads. psutil counts in ticks of 10 ms, and this clock does not."""
    return time.clock_gettime(~pid << 3 | 2)  # Linux's name for it, as in clock_getcpuclockid.
