"""An engine with no vLLM, on the connector's own client: it takes orders to drain, and is as busy
as a test says. Run as a module, it takes the command line of `vllm serve`.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from kvlink_connector.settings import read_settings
from kvlink_connector.sidecar.client import SidecarClient
from kvlink_proto import payload_hash
from kvlink_proto.v1 import engine_pb2 as api
from rig import records


class _Process:
    def __init__(self, engine, socket, state):
        self._engine, self._state = engine, state
        self.client = SidecarClient(socket, self)

    def whole_state(self):
        return [self._state]

    def reminders(self):
        return []

    def on_order(self, order):
        is_scheduler = self._state.HasField("scheduler")
        if order.HasField("drain"):
            entry = self._state.scheduler.engine if is_scheduler else self._state.worker
            entry.draining = order.drain
            self.client.resend_state()
        elif order.HasField("connect"):
            state = self._engine.links.get(order.connect.engine_id, api.LINK_STATE_READY)
            report = api.LinkReport(incarnation=order.connect.incarnation, state=state)
            self.client.send(api.Event(link=report))
        elif is_scheduler and (order.pulse or order.roll_call):
            self.client.send(api.Event(activity=self._engine.activity()))


class PretendEngine(ExitStack):
    """`links` has the state of each link that is not to be ready, by prefiller."""

    def __init__(self, socket, name, role, address="", links=None, worker_socket=None, **profile):
        super().__init__()
        self.links, self.busy = links or {}, {}
        payload = secrets.token_bytes(16)
        entry = records.engine(name, [payload_hash(payload)], role, http_address=address)
        entry.incarnation, entry.served_model = payload.hex(), "tiny"
        entry.profile.CopyFrom(records.profile(role, **profile))
        worker = api.WorkerState(engine_id=name, payload=payload, profile=entry.profile)
        for at, state in (
            (worker_socket or socket, api.Event(worker=worker)),
            (socket, api.Event(scheduler=api.SchedulerState(engine=entry, says_farewell=True))),
        ):
            client = _Process(self, at, state).client
            client.attach(60)
            self.callback(client.close)
        self._scheduler, self._client = state.scheduler, client

    def halt(self, why):
        self._scheduler.engine.halt = why
        self._client.resend_state()

    def activity(self):
        return api.Activity(**{"quiet_seconds": 5} | self.busy)


class _Served(PretendEngine):
    def activity(self):
        """What the file `busy` holds, while there is one."""
        try:
            self.busy = json.loads(Path("busy").read_text())
        except FileNotFoundError:
            self.busy = {}
        return super().activity()


def main():
    """The model `starting` never attaches, and `untidy` has a child that ignores SIGTERM."""

    def stop(signum, _):
        print(f"stopped by {signal.Signals(signum).name}", flush=True)
        os._exit(7 if signum == signal.SIGINT else 0)

    for signum in signal.SIGTERM, signal.SIGINT:
        signal.signal(signum, stop)
    transfer = json.loads(sys.argv[-1])
    settings = read_settings(transfer["kv_connector_extra_config"])
    if sys.argv[2] == "untidy":
        subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)
    elif sys.argv[2] != "starting":
        role = records.PRODUCER if transfer["kv_role"] == "kv_producer" else records.CONSUMER
        name = transfer["engine_id"] + "_dp0" * ("--headless" in sys.argv)
        _Served(settings.socket, name, role, settings.api(0)[1])
    print(f"in pool {settings.pool}, with programs in {os.get_exec_path()[0]}")
    print(f"serving with {json.dumps(sys.argv[1:-2])} as {os.getpid()}", flush=True)
    while True:
        time.sleep(0.1)


if __name__ == "__main__":
    main()
