"""`kvlink feed` against real sidecars and routers, with stand-ins for engines."""

import contextlib
import json
import os
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from kvlink_proto.v1.engine_pb2 import Activity, Event
from kvlink_sidecar.feeds.serving.choice import NOT_THE_SAME
from rig import records
from rig.apis import grpc_health_endpoint, health_endpoint
from rig.certificates import CertManager, mount
from rig.processes import BIN, clean_environment, free_port, http
from rig.routers import Smg, VllmRouter, start_feed
from rig.waiting import wait_equal, wait_for
from stand_ins import attach_client, states


@contextmanager
def engine(node, name, role, model="tiny", address=None, entry=(), **profile):
    """Gives its address. `entry` has further fields of what it lists."""
    with ExitStack() as stack:
        address = address or stack.enter_context(health_endpoint()).address
        scheduler, worker = states(name, role, **profile)
        listed = scheduler.scheduler.engine
        listed.MergeFrom(type(listed)(http_address=address, served_model=model, **dict(entry)))
        attach_client(stack, node, worker)
        party, client = attach_client(stack, node, scheduler)
        party.on_order = lambda order: order.pulse and client.send(Event(activity=Activity()))
        yield address


@contextmanager
def pair_with(node, entry=(), **options):
    """Gives the API of a prefiller and of a decoder."""
    with (
        health_endpoint(**options) as one,
        health_endpoint(**options) as other,
        engine(node, "P", records.PRODUCER, address=one.address, entry=entry),
        engine(node, "D", records.CONSUMER, address=other.address, entry=entry),
    ):
        yield one, other


def answerer(router, key=""):
    """The address of the decoder that answers a request, or the status of its failure."""
    body = json.dumps({"model": "tiny", "prompt": "a", "max_tokens": 2}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(f"{router.url}/v1/completions", body, headers)
    try:
        return json.load(http.open(request, timeout=30))["choices"][0]["text"]
    except urllib.error.HTTPError as error:
        return error.code


def reasons(node):
    return {row["engine_id"]: row["reason"] for row in node.tool("engines")}


@pytest.fixture
def node(fleet):
    return fleet.sidecar("node", "--max-links", 0)


@pytest.fixture
def pair(node):
    with engine(node, "P", records.PRODUCER) as one, engine(node, "D", records.CONSUMER) as other:
        yield {one: "prefill", other: "decode"}


def add_worker(smg, address, **fields):
    spec = {"url": f"http://{address}", "worker_type": "decode", "runtime_type": "vllm"} | fields
    headers = {"Content-Type": "application/json"}
    http.open(urllib.request.Request(f"{smg.url}/workers", json.dumps(spec).encode(), headers))
    wait_for(lambda: address in smg.engines())


def test_a_feed_asks_which_model_and_pool(fleet, node, pair):
    with engine(node, "other", records.PRODUCER, "large", pool="east"):
        feed = start_feed(fleet, node, "llm-d", path := fleet.folder / "file")
        assert feed.popen.wait(60) == 2
        assert "--model 'large' --pool 'east' or --model 'tiny' --pool 'default'" in feed.log

        feed = start_feed(fleet, node, "llm-d", path, "--model", "tin")
        wait_for(lambda: "no engine has that model and pool" in feed.log)
        feed.stop()
        start_feed(fleet, node, "llm-d", path, "--pool", "default")
        wait_equal(lambda: path.exists() and len(json.loads(path.read_text())["endpoints"]), 2)
        expected = {"other": "no feed serves its model and pool", "P": "", "D": ""}
        wait_equal(lambda: reasons(node), expected)


@pytest.mark.parametrize("kind", [VllmRouter, Smg])
def test_a_router_that_is_down_costs_one_line_and_is_tried_again(fleet, node, pair, kind):
    (router := kind(fleet)).process.kill()
    feed = router.feed(node)
    wait_for(lambda: "will keep trying" in feed.log)
    wait_for(lambda: "it cannot tell the router" in node.faults().get("feed", ""))
    router.start()
    wait_equal(router.engines, pair)
    wait_for(lambda: "has been told" in feed.log)
    assert feed.log.count("WARNING") == 1


def test_smg_loses_only_workers_that_a_feed_added_or_that_are_ours(fleet, node, pair):
    smg = Smg(fleet)
    with health_endpoint() as foreign, health_endpoint() as orphan, health_endpoint() as unknown:
        add_worker(smg, foreign.address)
        with (
            engine(node, "E", records.CONSUMER, address=orphan.address),
            engine(node, "F", records.CONSUMER, address=unknown.address),
        ):
            add_worker(smg, unknown.address, worker_type="prefill")
            feed = smg.feed(node)
            others = dict.fromkeys([foreign.address, orphan.address, unknown.address], "decode")
            wait_equal(smg.engines, pair | others)
            feed.kill()
        foreign.status = orphan.status = 503
        node.process.kill()  # Now no sidecar knows that they were ever there.
        node.start()
        smg.feed(node)
        del others[orphan.address]
        wait_equal(smg.engines, pair | others)


def test_smg_with_a_key(fleet, node, pair):
    smg = Smg(fleet, flags=("--control-plane-api-keys", "1:feed:admin:secret"))
    refused = smg.feed(node)
    wait_for(lambda: "set KVLINK_ROUTER_API_KEY" in refused.log)
    smg.feed(node, KVLINK_ROUTER_API_KEY="secret")
    request = urllib.request.Request(
        f"{smg.url}/workers", headers={"Authorization": "Bearer secret"}
    )
    wait_equal(lambda: len(json.load(http.open(request))["workers"]), 2)


def test_smg_with_engines_that_want_a_key(fleet, node):
    smg = Smg(fleet)
    with pair_with(node, key="secret") as (_, decoder):
        keyless = smg.feed(node)
        wait_for(lambda: "set KVLINK_ENGINE_API_KEY" in keyless.log)
        assert answerer(smg, "secret") == 503
        wait_for(lambda: "set KVLINK_ENGINE_API_KEY" in node.run_tool("doctor").stdout)
        keyless.kill()
        smg.feed(node, KVLINK_ENGINE_API_KEY="secret")
        wait_equal(lambda: answerer(smg, "secret"), decoder.address)


def test_a_feed_without_its_sidecar_does_not_undo_what_another_tells_smg(fleet, node, pair):
    def calls(method):
        return smg.process.log.count(f"[0m{method} ")  # After a colour's end.

    smg, lost = Smg(fleet), fleet.sidecar("lost", join=node)
    with health_endpoint() as api, ExitStack() as leaving:
        with engine(node, "E", records.CONSUMER, address=api.address, entry={"draining": True}):
            gone = leaving.enter_context(engine(node, "F", records.CONSUMER))
            outdated = smg.feed(lost)
            wait_equal(smg.engines, pair | {gone: "decode"})
            lost.process.kill()
            wait_for(lambda: "does not answer" in outdated.log)
        with (
            engine(node, "E'", records.CONSUMER, address=api.address),
            engine(node, "F'", records.CONSUMER, address=gone, entry={"draining": True}),
        ):
            smg.feed(node)
            wait_equal(smg.engines, pair | {api.address: "decode"})
            changes, listings = (calls("POST"), calls("DELETE")), calls("GET")
            wait_for(lambda: calls("GET") > listings + 30)
            assert (calls("POST"), calls("DELETE")) == changes
            assert all(changes)


def test_a_feed_without_its_sidecar_offers_a_restarted_engine_if_it_has_the_model(
    fleet, node, pair
):
    def last_word():
        return feed.log.rpartition(f"E at {api.address} is ")[2].partition("\n")[0]

    with health_endpoint() as api:
        with engine(node, "E", records.CONSUMER, address=api.address):
            feed = start_feed(fleet, node, "llm-d", path := fleet.folder / "file")
            wait_equal(last_word, "offered to decode")
        wait_equal(last_word, "not offered: it has exited")
        api.status = 503
        node.process.kill()
        wait_equal(last_word, "not offered: its /ping gives 503")
        api.model, api.status = "tiny-2", 200
        wait_equal(last_word, f"not offered: {NOT_THE_SAME}")
        api.model = "tiny"
        wait_for(lambda: f'"{api.server_port}"' in path.read_text())
    node.start()  # Or the engines would wait for it as they stop.


def test_a_feed_that_starts_waits_neither_for_a_silent_api_nor_for_its_log(fleet, node, pair):
    router, (unread, log) = VllmRouter(fleet), os.pipe()
    os.set_blocking(log, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(log, b"\n" * 4096)
    os.set_blocking(log, True)
    command = [BIN / "kvlink", "--socket", node.socket, "feed", router.name, router.discovery]
    with (
        health_endpoint() as silent,
        engine(node, "E", records.CONSUMER, address=silent.address),
        open(unread, "rb") as lines,
    ):
        silent.answering.clear()
        feed = subprocess.Popen(command, stderr=log, env=clean_environment())
        os.close(log)
        try:
            wait_equal(router.engines, pair)
            assert b"has not answered yet" in next(x for x in lines if b"not offered" in x)
        finally:
            feed.kill()
            feed.wait()


@pytest.mark.parametrize("kind", [VllmRouter, Smg])
def test_decoders_answer_while_the_last_prefiller_is_gone(fleet, node, kind):
    router = kind(fleet)
    with pair_with(node) as (prefiller, decoder):
        router.feed(node)
        both = {prefiller.address: "prefill", decoder.address: "decode"}
        wait_equal(router.engines, both)
        prefiller.status = 503
        wait_for(lambda: prefiller.address not in router.engines())
        wait_equal(lambda: answerer(router), decoder.address)
        assert ["the decoders prefill too" in c for c in node.faults().values()].count(True) == 1
        if kind is Smg:  # vllm-router's entries end by themselves.
            prefiller.status = 200
            wait_equal(router.engines, both)


def test_both_routers_use_https_engines(fleet, node):
    mount(tls := fleet.folder / "tls", CertManager().secret("localhost"))
    ca = str(tls / "ca.crt")
    routers = VllmRouter(fleet, SSL_CERT_FILE=ca), Smg(fleet, flags=("--ca-cert-paths", ca))
    with pair_with(node, {"scheme": "https"}, tls=tls) as (_, decoder):
        for router in routers:
            router.feed(node)
        wait_equal(lambda: [*map(answerer, routers)], [decoder.address] * 2)
        schemes = [group["labels"].get("__scheme__") for group in node.targets()]
        assert schemes.count("https") == 2


def test_smg_gets_grpc_engines_and_a_feed_says_if_it_cannot_route_to_them(fleet, node):
    with (
        grpc_health_endpoint() as (one, _),
        grpc_health_endpoint() as (other, servicer),
        engine(node, "P", records.PRODUCER, address=one, entry={"scheme": "grpc"}),
        engine(node, "D", records.CONSUMER, address=other, entry={"scheme": "grpc"}),
    ):
        smg = Smg(fleet, flags=["--enable-igw"])
        feed = smg.feed(node)
        wait_equal(smg.engines, {f"grpc://{one}": "prefill", f"grpc://{other}": "decode"})
        for_http = Smg(fleet).feed(node)
        wait_for(lambda: "start it with --enable-igw" in for_http.log)
        assert "--enable-igw" not in feed.log
        servicer.set("", HealthCheckResponse.NOT_SERVING)
        wait_equal(smg.workers, [])


def test_smg_with_dp_aware_has_a_workers_role_corrected(fleet, node, pair):
    smg = Smg(fleet, flags=["--dp-aware"])
    add_worker(smg, next(iter(pair)), worker_type="decode")
    feed = smg.feed(node)
    wait_equal(smg.engines, pair)
    assert (answerer(smg), "WARNING" in feed.log) == ([*pair][1], False)


def test_a_feed_sees_through_llm_ds_proxy(fleet, node):
    with pair_with(node, behind_proxy=True) as (_, decoder):
        feed = start_feed(fleet, node, "llm-d", fleet.folder / "file")
        wait_for(lambda: f"D at {decoder.address} is offered" in feed.log)
        decoder.status = 502
        wait_for(lambda: "not offered: its /ping gives 502" in feed.log)


def test_a_feed_with_no_model_follows_its_models_replacement(fleet, node):
    smg = Smg(fleet)
    with ExitStack() as old:
        prefiller, decoder = old.enter_context(pair_with(node))
        feed = smg.feed(node)
        wait_equal(smg.engines, {prefiller.address: "prefill", decoder.address: "decode"})
        with (
            engine(node, "P2", records.PRODUCER, "large", weights="new") as one,
            engine(node, "D2", records.CONSUMER, "large", weights="new") as other,
        ):
            wait_for(lambda: "and not --model 'large'" in feed.log)
            assert one not in smg.engines()
            old.close()
            wait_equal(smg.engines, {one: "prefill", other: "decode"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("vllm-router", "30001"), "expected HOST:PORT"), (("smg", "grpc://a:1"), "expected a URL")],
)
def test_a_bad_target_is_named(node, arguments, cause):
    done = node.run_tool("feed", *arguments, check=False)
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_targets_lists_every_sidecar_and_each_api_once(fleet, node, pair):
    port = free_port()
    other = fleet.sidecar("other", "--metrics-listen", f"0.0.0.0:{port}", join=node)
    with engine(other, "D_dp1", records.CONSUMER, address=[*pair][1]):
        expected = dict.fromkeys([node.metrics_address, f"127.0.0.1:{port}"], "kvlink")

        def jobs():
            groups = node.targets()
            return sorted((*group["targets"], group["labels"]["job"]) for group in groups)

        wait_equal(jobs, sorted((expected | dict.fromkeys(pair, "vllm")).items()))
