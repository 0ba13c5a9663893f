"""The child of a `kvlink run` whose engine the test forks, which saves most of vLLM's start.

Called as `serve PID_FILE ...`, it prints the transfer config that it was given, and passes a
SIGTERM on to the process in that file.
"""

import os
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print(f"config: {sys.argv[-1]}", flush=True)
    signum = signal.sigwait([signal.SIGTERM])
    os.kill(int(Path(sys.argv[2]).read_text()), signum)
