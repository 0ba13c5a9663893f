"""Switches for faults in one process's NIXL. faulty_connector.py is the other end.

drop-notifications  notifications are lost
wrong-block         each read fetches one block from the wrong place
hold-reads          reads do not begin until the fault is off, and look slow meanwhile
fail-reads          reads end in an error
long-reads          each read is one of thousands of scattered pieces, as in a cache long in service
break-connection    the next read is as long, and each link over TCP breaks during it
repeat-reports      each notification is sent five times
"""

import shutil


class Faults:
    MODULE = "rig.faulty_connector"

    def __init__(self, folder):
        self._folder = folder
        self.environment = {"RIG_FAULTS": str(folder)}
        folder.mkdir()

    def on(self, name, agents=""):
        """`agents` is a part of the names of those that it applies to, such as `tp1`."""
        (self._folder / "new").write_text(agents)
        (self._folder / "new").rename(self._folder / name)

    def off(self, name):
        (self._folder / name).unlink(missing_ok=True)

    def is_on(self, name):
        return (self._folder / name).exists()

    def struck(self, name):
        return (self._folder / f"{name}.struck").exists()

    def clear(self):
        shutil.rmtree(self._folder)
        self._folder.mkdir()
