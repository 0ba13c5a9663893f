"""Random faults on a simulated cluster, after which it must converge and then stay quiet."""

from kvlink_proto.v1.record_pb2 import WorkerEntry
from rig.simulator import Simulator

SEEDS = ("n0", "n1")
FAULTS = 25


class Trial:
    def __init__(self, seed):
        self.simulator = simulator = Simulator(seed)
        self.random = random = simulator.random
        simulator.jitter = random.choice([0, 0.01, 0.2])
        simulator.loss = random.choice([0, 0.01, 0.1])
        self.down = [f"n{number}" for number in range(random.randint(2, 16))]
        self.story = []

    def play(self):
        simulator, random = self.simulator, self.random
        while self.down:
            self.start()
        faults = [
            *(self.start, self.start, self.stop, self.publish, self.pause, self.step_clock),
            *(self.partition, self.cut_one_way, self.wall, self.heal, self.heal),
            *(self.drop_messages, self.lose_a_push),
        ]
        for _ in range(FAULTS):
            simulator.run(random.choice([0, 0.002, 0.1, 1, 4, 10]))
            fault = random.choice(faults) if simulator.hosts else self.start
            self.story.append(f"{simulator.now:8.3f} {fault.__name__} {fault() or ''}")
        self.heal()
        simulator.loss = 0
        # Nodes that have never met can find each other only through a seed.
        while not set(SEEDS) & set(simulator.hosts):
            self.start()
        simulator.run_until(simulator.converged, limit=90)
        simulator.run(10)  # For dials that were under way.
        simulator.run_until(simulator.converged, limit=10)
        before = self._marks()
        simulator.run(15)
        assert self._marks() == before, "the cluster does not come to rest"
        return simulator

    def _marks(self):
        summaries = [host.core.summary for host in self.simulator.hosts.values()]
        return summaries, len(self.simulator.verdicts)

    def _some(self, least=1):
        addresses = list(self.simulator.hosts)
        return self.random.sample(addresses, self.random.randint(least, len(addresses)))

    def _awake(self):
        self.simulator.resume(address := self._some()[0])
        return address

    def start(self):
        if not self.down:
            return None
        name = self.down.pop(self.random.randrange(len(self.down)))
        free = [a for n in range(20) if (a := f"a{n}") not in self.simulator.hosts]
        address = name if name in SEEDS else self.random.choice(free)  # Addresses are reused.
        step = self.random.choice([0, 0, -1000, 1000])
        self.simulator.start(name, SEEDS, address, wall_clock_step=step)
        return name, address, step

    def stop(self):
        simulator, address = self.simulator, self._awake()
        self.down.append(simulator.hosts[address].name)
        (how := self.random.choice([simulator.kill, simulator.vanish, simulator.leave]))(address)
        return how.__name__, address

    def publish(self):
        worker = WorkerEntry(agent_name=str(self.random.random()))
        self.simulator.publish(address := self._awake(), [worker])
        return address

    def pause(self):
        self.simulator.pause(address := self._some()[0])
        return address

    def step_clock(self):
        self.simulator.step_clock(address := self._some()[0], self.random.choice([2, 60, 5000]))
        return address

    def partition(self):
        side = self._some()
        self.simulator.partition(side, [a for a in self.simulator.hosts if a not in side])
        return side

    def cut_one_way(self):
        self.simulator.cut(*(ends := (self._some(), self._some())))
        return ends

    def wall(self):
        self.simulator.wall(address := self._some()[0])
        return address

    def drop_messages(self):
        self.simulator.drops = lambda *_: self.random.random() < 0.3

    def lose_a_push(self):
        before, self.simulator.drops = self.simulator.drops, lambda *_: True
        address = self.publish()
        self.simulator.drops = before
        return address

    def heal(self):
        self.simulator.drops = lambda *_: False
        self.simulator.mend()
        for address in self.simulator.hosts:
            self.simulator.resume(address)


def search(seeds):
    for seed in seeds:
        trial = Trial(seed)
        try:
            trial.play()
        except Exception as error:
            replay = f'seed {seed} fails; replay it with `make bench-search ARGS="1 {seed}"`'
            raise AssertionError("\n".join([*trial.story, replay])) from error
