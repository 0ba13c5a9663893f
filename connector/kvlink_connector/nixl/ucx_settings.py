"""KVLink's defaults for UCX, which reads its settings from the environment."""

import os
import re
from collections.abc import MutableMapping

from kvlink_connector.logs import log

SEGMENT_KB = 64
_RECEIVED = "UCX_TCP_RX_SEG_SIZE"


def apply(environment: MutableMapping[str, str]) -> None:
    # Otherwise connecting to a peer that is cut off locks the agent, and so the engine.
    environment.setdefault("UCX_TCP_CONN_NB", "y")
    # The reading thread shares a lock with NIXL's, which would spin while the holder has no core.
    environment.setdefault("UCX_USE_MT_MUTEX", "y")
    # UCX would send 8 kB a call, though by default it has room to receive this much.
    environment.setdefault("UCX_TCP_TX_SEG_SIZE", f"{SEGMENT_KB}k")
    # Peers do not agree on the size, and a larger segment would overrun the buffer.
    size = re.fullmatch(r"\s*(\d+)\s*(k?)b?\s*", environment.get(_RECEIVED, ""), re.IGNORECASE)
    if size and int(size[1]) < SEGMENT_KB * (1 if size[2] else 1024):
        log.warning("KVLink: raising %s to the %d kB that its peers send", _RECEIVED, SEGMENT_KB)
        environment[_RECEIVED] = f"{SEGMENT_KB}k"
    # UCX would keep a dead prefiller's GPU memory mapped, which its successor needs.
    if os.path.exists("/dev/nvidiactl"):  # Elsewhere it would warn of an unused variable.
        environment.setdefault("UCX_CUDA_IPC_CACHE", "n")
