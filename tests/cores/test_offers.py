"""What a prefiller's scheduler offers. tests/weightless has it on vLLM's scheduler."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvlink_connector.hold.leases import Leases
from kvlink_connector.hold.scheduler import HoldScheduler, Progress
from kvlink_connector.identity.absent_media import AbsentMedia
from kvlink_connector.identity.request import Adapter, Media, Request
from kvlink_connector.wire.digest import seal
from kvlink_connector.wire.messages import StepOrders
from kvlink_connector.wire.push import keys_of
from rig.cores import PREFILLER, STOCK_PARAMS, Outlet, checked

REQUEST = Request("r", [1, 2, 3, 4], 3, adapter=Adapter(1, "tuned", "/"))


class Prefiller(HoldScheduler):
    def __init__(self, **traits):
        self.leases, self.absent = Leases(1, Outlet()), AbsentMedia([])
        adapters = SimpleNamespace(identity=lambda adapter: f"hash of {adapter.name}")
        super().__init__(self.leases, adapters, self.absent, **traits)
        self.leases.fill(StepOrders(), ["r", "no slot"])
        self.grant = self.leases.grant_of("r")

    def offer(self, request=REQUEST, *origin):
        return super().offer(request, STOCK_PARAMS, PREFILLER, "node", *origin)


@pytest.mark.parametrize(
    ("traits", "progress", "offered"),
    [
        ({"keeps_state": True, "drafts": True}, Progress(8, known=9, computed=8), 8),
        ({}, Progress(8, known=12, computed=11), 11),
        ({}, Progress(8, known=12, computed=14), 11),
        ({"drops_old_blocks": True}, Progress(8, known=12, computed=14, in_flight=3), 11),
        ({"drops_old_blocks": True}, Progress(8, known=12, computed=14, in_flight=2), 0),
        ({"keeps_state": True}, Progress(8, known=12, computed=11), 11),
        ({"keeps_state": True}, Progress(8, known=12, computed=12, in_flight=1), 0),
        ({"keeps_state": True, "drafts": True}, Progress(8, known=12, computed=11), 0),
    ],
)
def test_only_kv_that_no_step_can_change_is_offered(caplog, traits, progress, offered):
    assert Prefiller(**traits).tokens_to_offer("r", progress, prompt_only=False) == offered
    warnings = ["KVLink: offering no KV of request 'r'" in line for line in caplog.messages]
    assert warnings == ([] if offered else [True])


def test_a_prefill_that_has_made_several_tokens_offers_its_prompt():
    assert Prefiller().tokens_to_offer("r", Progress(8, known=12, computed=11), True) == 8


def test_blocks_that_no_fence_covers_are_not_offered():
    assert Prefiller().tokens_to_offer("no slot", Progress(8, 9, 8), True) == 0


def test_an_offer_holds_a_lease_and_seals_the_tokens_that_are_held():
    prefiller = Prefiller()
    params = prefiller.offer()
    source = checked(params, REQUEST.content(3, "hash of tuned"))
    assert source.proof.seal == seal(prefiller.grant.token, source.proof.digest)
    assert (source.peer.key, params["kvlink"]["node"]) == (PREFILLER, "node")
    assert [(x.lease_id, x.request_id) for x in prefiller.leases.held()] == [(source.lease, "r")]


def test_kv_from_before_a_change_of_weights_gets_a_seal_that_no_fence_passes():
    prefiller = Prefiller()
    prefiller.leases.void()
    ticket = prefiller.offer()["kvlink"]
    assert ticket["seal"] != seal(prefiller.grant.token, ticket["digest"])
    assert ticket["lease"] == prefiller.grant.lease_id


def test_an_engine_without_the_media_offers_what_one_with_them_would():
    seeing = replace(REQUEST, media=(Media("cat", 0, 2),)).content(3, "hash of tuned")
    prefiller = Prefiller()
    salt = prefiller.absent.note(REQUEST, "lease", seeing.media_end, seeing.media_digest)
    source = checked(prefiller.offer(replace(REQUEST, cache_salt=salt)), seeing)
    assert (source.media_end, source.media_digest) == (2, seeing.media_digest)


def test_a_leg_has_the_keys_that_its_decoder_asks_by():
    request = replace(REQUEST, id="alias", alias_of="r")
    content = REQUEST.content(3, "hash of tuned")
    assert Prefiller().push_keys(request, 3) == keys_of("r", {}, content)
    assert Prefiller().push_keys(REQUEST, 3) == keys_of("r", {}, content)


def test_an_offers_blocks_count_as_held():
    (prefiller := Prefiller()).offer()
    assert prefiller.leases.held_share() == 2


@pytest.mark.parametrize("origin", [[], ["a" * 32]])
def test_an_offer_names_the_origin_of_its_kv_only_if_the_prefiller_vouches_for_it(origin):
    params = Prefiller().offer(REQUEST, *origin)
    assert checked(params, REQUEST.content(3, "hash of tuned")).origin == "".join(origin)
