import pytest

from kvlink_proto import payload_hash
from kvlink_proto.metrics import READS
from kvlink_proto.v1.engine_pb2 import (
    AgentSettings,
    Series,
    Totals,
    WorkerState,
)
from kvlink_proto.v1.record_pb2 import (
    AGENT_STATE_CREATED,
    AGENT_STATE_DRAINING,
    AGENT_STATE_PUBLISHED,
    AGENT_STATE_RETIRED,
    EngineEntry,
    Record,
    WorkerEntry,
)
from kvlink_proto.v1.refusal_pb2 import REFUSAL_CAUSE_PAYLOAD_SIZE, REFUSAL_CAUSE_RECORD_SIZE
from kvlink_sidecar.core import agents as agents_module
from kvlink_sidecar.core import totals
from kvlink_sidecar.core.agents import MAX_ENTRY_BYTES, RETIRED_FOR, Agent, Agents
from kvlink_sidecar.core.limits import MAX_PAYLOAD_BYTES, MAX_RECORD_BYTES
from kvlink_sidecar.errors import RefusalError


def states(agents):
    return [agent.entry.state for agent in agents.agents()]


def test_each_start_gets_a_name_of_its_own_and_keeps_it_under_another_sidecar():
    agents, state = Agents("node", AgentSettings(progress_delay_us=2)), WorkerState(engine_id="P")
    first, second = agents.on_worker("one", state, 0), agents.on_worker("two", state, 0)
    assert first.agent_name != second.agent_name
    assert first.settings.progress_delay_us == 2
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


def test_a_retirement_ends_on_time_also_for_a_life_that_another_has_replaced():
    agents = Agents("node", AgentSettings())
    for payload, life in ((b"old", "old"), (b"new", "new"), (b"new", "new")):
        agents.on_worker("worker", WorkerState(payload=payload), 100)
        agents.on_scheduler("scheduler", EngineEntry(incarnation=life), 100)
    agents.tick(100 + RETIRED_FOR - 1)
    assert [(e.incarnation, e.retired) for e in agents.engines()] == [("new", False), ("old", True)]
    agents.take_changes()
    agents.tick(100 + RETIRED_FOR)
    assert (len(agents.engines()), len(agents.agents()), len(agents.take_changes())) == (1, 1, 2)


def test_a_new_agent_has_its_ranks_and_the_sidecars_settings_until_it_states_its_own():
    ours, its_own = AgentSettings(progress_delay_us=2), AgentSettings(progress_delay_us=5)
    agents, fields = Agents("node", ours), {"agent_name": "name", "tp_rank": 1, "pp_rank": 2}
    agents.on_worker("session", WorkerState(**fields), 0)
    assert agents.agents() == [Agent(WorkerEntry(state=AGENT_STATE_CREATED, **fields), ours, b"")]
    agents.on_worker("session", WorkerState(settings=its_own, draining=True, **fields), 0)
    (agent,) = agents.agents()
    assert (agent.settings, agent.entry.state) == (its_own, AGENT_STATE_DRAINING)


def test_a_payload_may_be_as_large_as_the_limit_and_no_larger():
    agents = Agents("node", AgentSettings())
    agents.on_worker("session", WorkerState(payload=bytes(MAX_PAYLOAD_BYTES)), 0)
    with pytest.raises(RefusalError, match=f"limit is {MAX_PAYLOAD_BYTES}") as refusal:
        agents.on_worker("session", WorkerState(payload=bytes(MAX_PAYLOAD_BYTES + 1)), 0)
    assert refusal.value.cause == REFUSAL_CAUSE_PAYLOAD_SIZE


def test_a_name_must_fit_the_entry_that_stays_after_retirement():
    agents, longest = Agents("node", AgentSettings()), "x" * (MAX_ENTRY_BYTES - 3)
    assert EngineEntry(incarnation=longest).ByteSize() == MAX_ENTRY_BYTES
    agents.on_scheduler("session", EngineEntry(incarnation=longest), 0)
    with pytest.raises(RefusalError, match="shorten engine_id") as refusal:
        agents.on_scheduler("session", EngineEntry(incarnation=longest + "x"), 0)
    assert refusal.value.cause == REFUSAL_CAUSE_RECORD_SIZE


def test_a_process_that_repeats_its_state_needs_no_more_room(monkeypatch):
    agents, entry = Agents("node", AgentSettings()), EngineEntry(incarnation="life")
    agents.on_worker("worker", WorkerState(), 0)
    room = entry.ByteSize() + agents.agents()[0].entry.ByteSize() + 2 * 4
    monkeypatch.setattr(agents_module, "MAX_LIVE_BYTES", room)
    for _ in range(2):
        agents.on_scheduler("scheduler", entry, 0)
        agents.on_worker("worker", WorkerState(), 0)
    monkeypatch.setattr(agents_module, "MAX_LIVE_BYTES", room - 1)
    with pytest.raises(RefusalError):
        agents.on_worker("worker", WorkerState(), 0)


def test_the_oldest_retirement_makes_room_for_a_new_one(monkeypatch):
    monkeypatch.setattr(agents_module, "MAX_RETIRED", 1)
    agents = Agents("node", AgentSettings())
    for name in "old", "new":
        agents.on_worker(name, WorkerState(agent_name=name), 0)
        agents.on_exit(name, 0)
    new = WorkerEntry(agent_name="new", state=AGENT_STATE_RETIRED)
    parts = [part for part in agents.take_changes().values() if part is not None]
    assert parts == [Record(node="node", workers=[new])]
