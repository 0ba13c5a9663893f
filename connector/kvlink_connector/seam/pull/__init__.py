"""The only subclasses of vLLM's classes: its pull connector, and that connector's two halves."""

from kvlink_connector.seam import contract

for _path in contract.TABLE:  # Before any import here can fail with a less helpful error.
    if _path not in contract.IN_WORKERS:
        contract.check(_path)
