from random import Random

import pytest

from kvlink_proto import payload_hash
from kvlink_proto.metrics import READS
from kvlink_proto.v1.engine_pb2 import (
    AgentSettings,
    Event,
    SchedulerState,
    Series,
    Totals,
    WorkerState,
)
from kvlink_proto.v1.record_pb2 import (
    AGENT_STATE_PUBLISHED,
    AGENT_STATE_RETIRED,
    EngineEntry,
    Record,
)
from kvlink_sidecar.core import totals
from kvlink_sidecar.core.agents import RETIRED_FOR, Agents
from kvlink_sidecar.core.gossip.protocol import Protocol
from kvlink_sidecar.core.limits import MAX_RECORD_BYTES
from kvlink_sidecar.errors import RefusalError
from kvlink_sidecar.node import Node
from rig.records import engine


def states(agents):
    return [agent.entry.state for agent in agents.agents()]


def test_each_start_gets_a_name_of_its_own_and_keeps_it_under_another_sidecar():
    agents, state = Agents("node", AgentSettings(threads=2)), WorkerState(engine_id="P")
    first, second = agents.on_worker("one", state, 0), agents.on_worker("two", state, 0)
    assert first.agent_name != second.agent_name
    assert first.settings.threads == 2
    replay = WorkerState(engine_id="P", agent_name=first.agent_name)
    assert (
        Agents("renamed", AgentSettings()).on_worker("one", replay, 0).agent_name
        == first.agent_name
    )


def test_a_retired_agent_is_shown_for_a_while_and_its_payload_is_gone_at_once():
    agents = Agents("node", AgentSettings())
    agents.on_worker("session", WorkerState(payload=b"keys"), 0)
    assert agents.payload(payload_hash(b"keys")) == b"keys"
    agents.on_exit("session", 0)
    agents.tick(RETIRED_FOR - 1)
    assert (states(agents), agents.payload(payload_hash(b"keys"))) == ([AGENT_STATE_RETIRED], None)
    agents.tick(RETIRED_FOR)
    assert states(agents) == []


def test_attaching_again_takes_a_retirement_back():
    agents = Agents("node", AgentSettings())
    for _ in range(2):
        agents.on_exit("worker", 0)
        agents.on_exit("scheduler", 0)
        agents.on_worker("worker", WorkerState(payload=b"keys"), 0)
        agents.on_scheduler("scheduler", EngineEntry(incarnation="life"), 0)
    assert states(agents) == [AGENT_STATE_PUBLISHED]
    assert agents.engines() == [EngineEntry(incarnation="life")]


def test_totals_survive_an_exit_and_count_once_after_a_return(monkeypatch):
    def reads(count, result="ok"):
        return Totals(series=[Series(metric=READS.name, labels=[result], values=[count])])

    monkeypatch.setattr(totals, "MAX_DEPARTED", 1)
    book = totals.TotalsBook()
    for session in ("long gone", "returning"):
        book.on_totals(session, reads(5), 0)
        book.on_exit(session)
    book.on_totals("returning", reads(7), 0)
    book.on_totals("newer", reads(100, result="not known here"), 0)
    assert sum(v[0] for (name, _), v in book.sums().items() if name == READS.name) == 12


def test_no_mix_of_live_and_retired_agents_takes_a_record_past_its_limit():
    agents, state = Agents("n" * 253, AgentSettings()), WorkerState(engine_id="e" * 300)
    for number in range(1000):
        agents.on_worker(str(number), state, 0)
        agents.on_exit(str(number), 0)
    with pytest.raises(RefusalError, match="bytes of its record"):
        [agents.on_worker(f"live {number}", state, 0) for number in range(1000)]
    record = Record(node="n" * 253, workers=[agent.entry for agent in agents.agents()])
    assert 0.9 * MAX_RECORD_BYTES < record.ByteSize() < MAX_RECORD_BYTES - 1000


def test_sleep_retires_a_payload_and_waking_does_not_bring_it_back():
    agents = Agents("node", AgentSettings())
    for payload in (b"before", b"", b"after"):
        agents.on_worker("session", WorkerState(payload=payload), 0)
    assert [(agent.entry.payload_hash, agent.entry.state) for agent in agents.agents()] == [
        (payload_hash(b"after"), AGENT_STATE_PUBLISHED),
        (payload_hash(b"before"), AGENT_STATE_RETIRED),
    ]


def test_a_worker_that_attaches_before_its_scheduler_does_not_pass_for_drained():
    gossip = Protocol(Record(node="node", address="here", generation=1), "default", False, Random())
    node = Node(gossip, Agents("node", AgentSettings()), max_links=0)
    node.on_events("worker", [Event(worker=WorkerState(engine_id="P", payload=b"keys"))], 0)
    node.advance(0)
    assert node.schedulers_of("P") is None
    state = SchedulerState(engine=engine("P", [payload_hash(b"keys")]))
    node.on_events("scheduler", [Event(scheduler=state)], 0)
    assert node.schedulers_of("P") == {"P": "node"}
