"""Gossip beside Debian's `serf` at its LAN defaults: `gossip.py [NODES [SATURATED_SECONDS]]`.

Both clusters run on loopback throughout, and trials alternate. A node knows of something when
its log line arrives here. KVLink runs with TLS, and serf in plaintext.
"""

import os
import queue
import re
import selectors
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from random import Random

from kvlink_proto.channels import socket_channel
from kvlink_proto.v1.engine_pb2 import AttachRequest, Event, SchedulerState
from kvlink_proto.v1.engine_pb2_grpc import EngineServiceStub
from rig.certificates import Authority
from rig.processes import BIN, clean_environment, free_port
from rig.records import GREETING, engine

CHANGES, DEATHS, BUSY_LOOPS = 30, 7, 16


class Cluster:
    """Starts one system's processes, and notes when each line of their logs arrives."""

    def __init__(self, size, stack):
        self.names = [f"n{number:02}" for number in range(size)]
        self.ports = {name: (free_port(), free_port()) for name in self.names}
        self.processes, self.lines = {}, []
        self._pipes = selectors.EpollSelector()
        threading.Thread(target=self._listen, daemon=True).start()
        stack.callback(lambda: [self.kill(name) for name in list(self.processes)])
        for name in self.names:
            self.start(name)

    def start(self, name):
        mark = len(self.lines)
        self.processes[name] = process = subprocess.Popen(
            [str(part) for part in self.command(name, f"127.0.0.1:{self.ports[self.names[0]][0]}")],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=clean_environment(),
        )
        self._pipes.register(process.stdout, selectors.EVENT_READ, (name, bytearray()))
        self.heard(self.joined(name), mark, set(self.processes) - {name})
        self.heard(self.started, mark, {name})

    def kill(self, name):
        (process := self.processes.pop(name)).kill()
        process.wait()

    def heard(self, pattern, mark, names):
        """When each of these nodes first logged it, after line number `mark`."""

        def times():
            lines = reversed(self.lines[mark:])
            return {name: at for at, name, line in lines if re.search(pattern, line)}

        while not names <= (found := times()).keys():
            assert all(p.poll() is None for p in self.processes.values()), self.lines[-20:]
            time.sleep(0.5)  # Seldom, to leave the cores to the nodes.
        return found

    def time_a_change(self, name, number):
        """From the line of the node that changes to the last of all."""
        mark = len(self.lines)
        with ExitStack() as stack:
            found = self.heard(self.change(name, number, stack), mark, set(self.names))
        return max(found.values()) - min(found.values())

    def time_a_death(self, name, signum):
        mark, started = len(self.lines), time.monotonic()
        process = self.processes.pop(name)
        try:
            process.send_signal(signum)
            found = self.heard(self.dead(name), mark, set(self.processes))
        finally:
            process.kill()
            process.wait()
        self.start(name)
        return max(found.values()) - started

    def _listen(self):
        while True:
            for key, _ in self._pipes.select():
                name, pending = key.data
                if not (data := os.read(key.fd, 1 << 16)):
                    self._pipes.unregister(key.fileobj)
                now = time.monotonic()
                *lines, pending[:] = (pending + data).split(b"\n")
                self.lines += [(now, name, line.decode()) for line in lines]


class Serf(Cluster):
    started = "EventMemberJoin"

    def command(self, name, seed):
        port, rpc = self.ports[name]
        join = () if name == self.names[0] else (f"-retry-join={seed}", "-retry-interval=1s")
        addresses = f"-bind=127.0.0.1:{port}", f"-rpc-addr=127.0.0.1:{rpc}"
        return "serf", "agent", f"-node={name}", *addresses, *join

    def joined(self, name):
        return f"EventMemberJoin: {name} "

    def dead(self, name):
        return f"EventMemberFailed: {name} "

    def change(self, name, number, _):
        rpc = f"-rpc-addr=127.0.0.1:{self.ports[name][1]}"
        subprocess.run(["serf", "tags", rpc, f"-set=n={number}"], check=True, capture_output=True)
        return f"EventMemberUpdate: {name}"


class KVLink(Cluster):
    started = "INFO node .* serves"

    def __init__(self, size, stack):
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvlink-")))
        self._tls = Authority(self._folder / "ca").issue("tls")
        super().__init__(size, stack)

    def command(self, name, seed):
        listen, metrics = (f"127.0.0.1:{port}" for port in self.ports[name])
        return (
            *(BIN / "kvlink-sidecar", "--node-name", name, "--socket", self._folder / name),
            *("--listen", listen, "--metrics-listen", metrics),
            *("--join", seed, "--tls-dir", self._tls),
        )

    def joined(self, name):
        return f"node {name}: alive"

    def dead(self, name):
        return f"node {name}: dead"

    def change(self, name, number, stack):
        """An engine attaches, and stays until the trial is over."""
        state = SchedulerState(engine=engine(f"e{number}", [bytes([n]) * 32 for n in range(8)]))
        outbox = queue.Queue()
        outbox.put(AttachRequest(**GREETING, session="s", events=[Event(scheduler=state)]))
        channel = stack.enter_context(socket_channel(str(self._folder / name)))
        stack.callback(outbox.put, None)
        stack.callback(EngineServiceStub(channel).Attach(iter(outbox.get, None)).cancel)
        return f"engine e{number} .*: starting"


def compare(title, clusters, trials, measure):
    random, seconds = Random(title), {cluster: [] for cluster in clusters}
    for number in range(trials):
        name = random.choice(clusters[0].names[1:])  # Not the seed, which a restart needs.
        for cluster in clusters:
            time.sleep(random.uniform(1, 2))  # Out of step with either's timers.
            seconds[cluster].append(measure(cluster, name, number))
    ours, theirs = (f"{statistics.median(s):7.3f} {max(s):7.3f}" for s in seconds.values())
    medians = [statistics.median(s) for s in seconds.values()]
    print(f"{title:28}{ours}   {theirs}   {medians[1] / medians[0]:5.1f}", flush=True)


def saturate(clusters, seconds, stack):
    marks = {cluster: len(cluster.lines) for cluster in clusters}
    for _ in range(BUSY_LOOPS):
        stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
    time.sleep(seconds)
    for cluster, mark in marks.items():
        assert all(process.poll() is None for process in cluster.processes.values())
        count = sum(bool(re.search(cluster.dead(r"\w+"), x)) for *_, x in cluster.lines[mark:])
        print(f"{type(cluster).__name__}: {count} false verdicts in {seconds} s of saturation")


def main(size="32", saturated="300"):
    if not shutil.which("serf"):
        sys.exit("this needs HashiCorp's serf: apt-get install serf")
    with ExitStack() as stack:
        clusters = KVLink(int(size), stack), Serf(int(size), stack)
        time.sleep(15)
        print(f"{size} nodes; median and worst seconds for KVLink, then serf; ratio of medians")
        compare("a change reaches all", clusters, CHANGES, Cluster.time_a_change)
        for title, signum in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            compare(
                f"{title}, and dead to all",
                *(clusters, DEATHS),
                lambda cluster, name, _, signum=signum: cluster.time_a_death(name, signum),
            )
        time.sleep(15)
        saturate(clusters, int(saturated), stack)


main(*sys.argv[1:])
