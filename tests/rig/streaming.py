"""Steady, streamed load on a router."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from rig.model import prompt
from rig.processes import BUILT_VLLM
from rig.waiting import DEADLINE, wait_for

INTERVAL = 4 if BUILT_VLLM else 0.4  # That build interprets its kernels.
_numbers = itertools.count()


class Load:
    """Sends on a beat, so that requests which hang do not hold up the rest."""

    def __init__(self, router, timeout):
        self._router, self._timeout = router, timeout
        self._sent = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._thread.join()

    def stop(self):
        self._stopping.set()

    @property
    def requests(self):
        return len(self._sent)

    @property
    def failures(self):
        """What went wrong with each request that failed or was cut short."""
        return [sent.result() for sent in self._sent if sent.result()]

    def send_more(self, count):
        goal = self.requests + count
        wait_for(lambda: self.requests >= goal, timeout=DEADLINE + count * INTERVAL)

    def _run(self):
        with ThreadPoolExecutor(256) as pool:
            while not self._stopping.wait(INTERVAL):
                self._sent.append(pool.submit(self._ask, next(_numbers)))

    def _ask(self, number):
        try:
            chunks = self._router.post(
                "completions",
                timeout=self._timeout,
                prompt=" ".join(map(str, prompt(number, 16))),  # SMG takes no token ids.
                max_tokens=40 if number % 8 == 0 else 8,
                ignore_eos=True,
                stream=True,
            )
        except (OSError, HTTPException) as error:
            return f"{time.strftime('%T')} {error!r}"
        ends = [
            choice["finish_reason"] for chunk in chunks[-1:] for choice in chunk.get("choices", ())
        ]
        return "" if ends == ["length"] else f"{time.strftime('%T')} ended with {chunks[-1:]}"
