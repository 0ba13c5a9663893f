import os
import threading
import time
from pathlib import Path

GRPC_THREADS = "event_engine", "lifeguard", "grpc"


def cpu_seconds(pid):
    """Of all of a process's threads. psutil counts in ticks of 10 ms, and this clock does not."""
    return time.clock_gettime(~pid << 3 | 2)  # Linux's name for it, as in clock_getcpuclockid.


def helpers_cpu_seconds(host):
    """Of a host's threads that are KVLink's or gRPC's: Python's, but for the engine's own."""
    ours = {thread.native_id for thread in threading.enumerate()} - {os.getpid()}
    return {
        task.name: int((task / "schedstat").read_text().split()[0]) / 1e9
        for task in Path("/proc/self/task").iterdir()
        if int(task.name) in ours or (task / "comm").read_text().startswith(GRPC_THREADS)
    }
