from kvlink_connector.decode.claims import LINGER, Claims
from kvlink_connector.sidecar.tally import Tally
from kvlink_connector.wire.params import Ticket
from kvlink_proto.v1.engine_pb2 import Lease
from kvlink_proto.v1.lease_pb2 import CAUSE_ABORTED
from kvlink_sidecar.core.ledger import GRACE, Ledger, Release

TICKET = Ticket("P", "node", "lease", "0", "digest", "seal")


def claimed():
    """Claims with one request, and what gives the notices that the client would now send."""
    deferred = []
    claims = Claims(deferred.append, Tally())
    claims.decoder = "D"
    assert claims.claim("request", TICKET, "prefiller")
    return claims, lambda: [event.notice for build in deferred if (event := build())]


def test_a_claim_is_sent_only_while_its_read_is_not_over():
    claims, notices = claimed()
    attempt = claims.dispatch("request", loads=True)
    assert notices() == [attempt.claim()]
    claims.on_loaded("request", failed=False)
    assert notices() == []


def test_an_abort_before_the_claim_has_left_still_frees_the_lease():
    claims, notices = claimed()
    claims.on_finished("request", aborted=True)
    (report,) = notices()
    ledger = Ledger()
    ledger.on_held("P", Lease(lease_id="lease", request_id="request"), 0)
    ledger.on_notice(report, 0)
    assert ledger.take_due(GRACE) == [Release(("P", "lease"), CAUSE_ABORTED)]


def test_an_abort_after_vllm_has_queued_the_read_leaves_it_to_the_workers():
    claims, notices = claimed()
    claims.commit("request")
    claims.on_finished("request", aborted=True)
    attempt = claims.dispatch("request", loads=True)
    assert notices() == [attempt.claim()]
    claims.on_loaded("request", failed=False)
    assert not claims
    assert claims.claim("retry", TICKET, "prefiller")


def test_a_shared_lease_is_given_back_a_while_after_its_last_reader():
    claims = Claims(lambda _: None, Tally())

    def begin(request_id):
        assert claims.claim(request_id, TICKET, "prefiller", shared=True)
        return claims.dispatch(request_id, loads=True)

    begin("first")
    claims.on_loaded("first", failed=False)
    assert claims.take_shared(0) == claims.take_shared(LINGER / 2) == []
    late = begin("late")
    assert claims.take_shared(10) == []
    claims.on_loaded("late", failed=False)
    assert (claims.take_shared(20), claims.lingering) == ([], True)
    assert (claims.take_shared(20 + LINGER), claims.lingering) == ([late], False)
    assert not claims.claim("replay", TICKET, "prefiller", shared=True)
