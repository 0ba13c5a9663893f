"""A feed's core, with the test for its sidecar and its health checks."""

from kvlink_proto.v1.record_pb2 import EngineEntry, Trouble
from kvlink_proto.v1.serving_pb2 import Candidate
from kvlink_sidecar.feeds.serving.choice import ServingSet
from kvlink_sidecar.feeds.serving.terms import Health
from rig.records import BOTH, CONSUMER, PRODUCER, REPLICA, profile

WELL, SILENT, REFUSED = Health(), Health("silent"), Health("refused", dead=True)
SAME_MODEL = Health(same_model=True)


def names(letter, count):
    return [f"{letter}{number}" for number in range(1, count + 1)]


def candidate(
    name, address=None, vouched_for=True, draining=False, model="m", halt=0, scheme="", **fields
):
    """Its role is by its first letter, and its address is its name unless one is given."""
    role = {"P": PRODUCER, "D": CONSUMER, "B": BOTH, "R": REPLICA}[name[0]]
    entry = EngineEntry(
        engine_id=name.rstrip("'"),
        incarnation=name,
        profile=profile(role, **{"weights": "old"} | fields),
        http_address=name if address is None else address,
        served_model=model,
        draining=draining,
        halt=halt,
        scheme=scheme,
    )
    return Candidate(entry=entry, vouched_for=vouched_for)


def trouble(engine, prefiller="", incompatible=False):
    return Trouble(incarnation=engine, prefiller=prefiller, reason="ill", incompatible=incompatible)


class Fleet(ServingSet):
    def __init__(self, *engines, groups=False, **router):
        super().__init__(groups, **router)
        self.now = 0
        self.lists(*engines)

    def lists(self, *engines, retired=(), troubles=()):
        known = self.apis()
        listed = [candidate(e) if isinstance(e, str) else e for e in engines]
        self.on_fleet(listed, retired, [trouble(*ends) for ends in troubles])
        for address in self.apis().keys() - known:
            self.on_health(address, WELL)
        return self.offered()

    def answer(self, health, *addresses):
        for address in addresses:
            self.on_health(address, health)
        return self.offered()

    def offered(self, after=0):
        self.now += after
        self.verdicts = self.decide(self.now)
        return {address for address, verdict in self.verdicts.items() if not verdict.exclusion}

    def why(self, address):
        self.offered()
        return self.verdicts[address].reason
