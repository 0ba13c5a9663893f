"""The checks of `kvlink doctor` that need the network or the clock."""

import asyncio
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from kvlink_proto.v1.admin_pb2 import Finding
from kvlink_proto.v1.peer_pb2 import InspectRequest
from kvlink_sidecar.daemon.config import Settings
from kvlink_sidecar.node import Node
from kvlink_sidecar.observe import findings, listings
from kvlink_sidecar.observe.findings import advice, fault
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.peer_client import Unreachable, WrongCluster
from kvlink_sidecar.rpc.peers import Peers, resolve
from kvlink_sidecar.rpc.survey import NO_LINKS, TIMEOUT, Survey
from kvlink_sidecar.tls.credentials import Credentials

SEEDS_TRIED = 16
WITNESSES = 3
RECENT = 60.0
# Refusals that no other check would show.
_REMEDIES = {
    "node_name": "give each node its own --node-name",
    "protocol": "upgrade the older side",
    "members": "split the fleet with --cluster",
    "payload_size": "see the limits in docs/security.md",
    "record_size": "see the limits in docs/security.md",
}


class Doctor:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        peers: Peers,
        survey: Survey,
        refusals: Refusals,
        credentials: Credentials | None,
    ) -> None:
        self._settings = settings
        self._node = node
        self._peers = peers
        self._survey = survey
        self._refusals = refusals
        self._credentials = credentials

    async def check_node(self, expiry_days: float) -> list[Finding]:
        seeds, address = await asyncio.gather(self._seeds(), self._advertised_address())
        return [
            *seeds,
            *address,
            *self._certificates(expiry_days),
            *self._recent_refusals(),
            *findings.of_local_engines(self._node),
            *findings.of_links(listings.links(self._node)),
            *findings.of_leases(self._node, time.monotonic()),
        ]

    async def check_pair(self, decoder_id: str, prefiller_id: str) -> list[Finding]:
        lives = {name: self._node.directory.named(name) for name in (decoder_id, prefiller_id)}
        if unknown := [name for name, engines in lives.items() if not engines]:
            remedy = (
                "check the id in `kvlink engines`, or run `kvlink doctor` on that engine's node"
            )
            return [fault("unknown", f"no engine {name!r} has started", remedy) for name in unknown]
        decoder, prefiller = lives[decoder_id][-1], lives[prefiller_id][-1]
        if obstacles := list(findings.of_pairing(decoder, prefiller)):
            return obstacles
        listing = await self._survey.links(decoder_id)
        links = [x for x in listing.links if (x.decoder, x.prefiller) == (decoder_id, prefiller_id)]
        silent = {name: why for name, why in listing.silent.items() if name in decoder.nodes}
        found = [
            *findings.of_engine(decoder),
            *findings.of_engine(prefiller),
            *findings.of_quantization(decoder, prefiller),
            *findings.of_links(links),
            *(
                fault(
                    "silent", f"node {name!r} does not answer: {why}", "run `kvlink doctor` there"
                )
                for name, why in sorted(silent.items())
            ),
        ]
        if not links and not silent and decoder.vouched_for and prefiller.vouched_for:
            cause = "the pair is not linked ahead, so its first request will wait for a link"
            found.append(advice("unlinked", cause, "raise --max-links, unless one is draining"))
        return found

    async def _seeds(self) -> list[Finding]:
        if not (seeds := self._settings.join):
            return []
        addresses = await resolve(seeds)
        tried = sorted(random.sample(addresses, min(SEEDS_TRIED, len(addresses))))
        outcomes = await asyncio.gather(*map(self._try_seed, tried))
        found = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
        if not addresses:
            cause = f"no seed's name resolves: {', '.join(map(str, seeds))}"
            found.append(fault("seeds", cause, "correct --join, or the DNS record"))
        if self._node.gossip.members.live:  # Then a seed that is down does no harm for now.
            return [advice(f.check, f.cause, f.remedy) if f.check == "seeds" else f for f in found]
        return found

    async def _try_seed(self, address: str) -> Finding | None:
        try:
            await self._survey.at(address, NO_LINKS, TIMEOUT)
        except WrongCluster as error:
            remedy = "give both the same --cluster, or correct --join"
            return fault("cluster", f"the seed {address} refuses this node: {error}", remedy)
        except Unreachable as error:
            if tls := await self._peers.tls_fault(address, error):
                remedy = "give all nodes a current certificate from one CA, in --tls-dir"
                return fault("tls", f"no TLS with the seed {address}: {tls}", remedy)
            remedy = "start its sidecar, open its port, or correct --join"
            return fault("seeds", f"the seed {address} cannot be reached: {error}", remedy)
        return None

    async def _advertised_address(self) -> list[Finding]:
        node = self._node
        live = sorted(node.gossip.members.live)
        witnesses = random.sample(live, min(WITNESSES, len(live)))
        request = InspectRequest(engine_id=NO_LINKS.engine_id, call_back=node.name)
        answers, _ = await self._survey.ask(witnesses, request, 2 * TIMEOUT)
        failures = {name: a.call_back_failure for name, a in answers.items() if a.call_back_failure}
        return [
            fault(
                "advertise",
                f"node {name!r} cannot reach this one at {node.gossip.record.address}: {why}",
                "set --advertise to an address that peers can dial, and open its port",
            )
            for name, why in sorted(failures.items())[:1]
        ]

    def _certificates(self, days: float) -> Iterator[Finding]:
        remedies = {
            "node": "renew it; the sidecar takes up new files by itself",
            "ca": "replace the CA, as docs/security.md describes",
        }
        for which, expiry in self._credentials.expiry.items() if self._credentials else ():
            if (left := expiry - datetime.now(UTC)) < timedelta(days):
                owner = "this node's" if which == "node" else "the CA's"
                verb = "expires" if left > timedelta() else "expired"
                cause = f"{owner} certificate {verb} at {expiry:%F %T} UTC"
                yield fault("certificate", cause, remedies[which])

    def _recent_refusals(self) -> Iterator[Finding]:
        for cause, (at, text) in self._refusals.latest.items():
            if cause in _REMEDIES and time.monotonic() - at < RECENT:
                yield fault(cause, f"a refusal {text}", _REMEDIES[cause])
