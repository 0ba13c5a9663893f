"""The process that weightless engines run in. Run as a module, it is a fork server.

It imports vLLM once, and forks a host for each connection. A host steps its engines, and between
steps runs the calls that come in: `(function, arguments)`, where the function takes the host.
"""

import os
import signal
import sys
import traceback
from multiprocessing.connection import Listener


class Host:
    def __init__(self):
        self.engines = {}

    def step(self):
        """Returns whether any engine has more to do."""
        for engine in self.engines.values():
            if engine.busy:
                engine.step()
        return any(engine.busy for engine in self.engines.values())

    def serve(self, connection):
        connection.send(os.getpid())
        while True:
            if connection.poll(0.001 if self.step() else None):
                function, arguments, options = connection.recv()
                try:
                    connection.send((True, function(self, *arguments, **options)))
                except Exception:
                    connection.send((False, traceback.format_exc()))


def main(address, model_dir):
    from rig import weightless

    weightless.warm_up(model_dir)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(address) as listener:
        while True:
            connection = listener.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    Host().serve(connection)
                except EOFError:
                    pass
                except BaseException:
                    traceback.print_exc()
                os._exit(1)
            connection.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
