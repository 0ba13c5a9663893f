"""Whether an agent outlives a reader that dies with reads pending. Bare NIXL, with no KVLink."""

import ctypes
import multiprocessing
import os
import signal
import time

SIZE, PIECE, TRIALS = 1 << 20, 1 << 15, 5


def build(name):
    from nixl._api import nixl_agent

    agent, buffer = nixl_agent(name), ctypes.create_string_buffer(SIZE)
    agent.register_memory([(ctypes.addressof(buffer), SIZE, 0, "")], "DRAM")
    return agent, buffer


def serve(pipe):
    agent, buffer = build("source")
    pipe.send((agent.get_agent_metadata(), ctypes.addressof(buffer)))
    signal.pause()


def read(pipe, metadata, source):
    agent, buffer = build("reader")
    peer = agent.add_remote_agent(metadata)
    local, remote = (
        agent.get_xfer_descs([(base + at, PIECE, 0) for at in range(0, SIZE, PIECE)], "DRAM")
        for base in (ctypes.addressof(buffer), source)
    )
    agent.transfer(handle := agent.initialize_xfer("READ", local, remote, peer))
    while agent.check_xfer_state(handle) == "PROC":
        time.sleep(0.001)
    pipe.send("connected")
    pipe.recv()
    agent.transfer(handle)
    pipe.send("posted")
    signal.pause()


def start(function, *arguments):
    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.Process(target=function, args=(theirs, *arguments))).start()
    return process, ours


def source_survives():
    source, pipe = start(serve)
    reader, pipe = start(read, *pipe.recv())
    pipe.recv()
    os.kill(source.pid, signal.SIGSTOP)  # Stands in for a source that is merely behind.
    pipe.send("go on")
    pipe.recv()
    reader.kill()
    reader.join()
    os.kill(source.pid, signal.SIGCONT)
    source.join(1)
    survived = source.is_alive()
    source.kill()
    return survived


for transports in ("tcp", "tcp,cma"):
    os.environ.update(UCX_TLS=transports, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    survivals = sum(source_survives() for _ in range(TRIALS))
    print(f"UCX_TLS={transports}: the source survived {survivals} of {TRIALS} times")
