from kvlink_connector.claims import Claims
from kvlink_connector.params import Ticket
from kvlink_connector.tally import Tally
from kvlink_proto.v1.engine_pb2 import Lease
from kvlink_proto.v1.lease_pb2 import CAUSE_ABORTED
from kvlink_sidecar.leases import GRACE, Ledger, Release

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
