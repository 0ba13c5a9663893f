"""Dials seeds and members, to find out why the cluster is not whole."""

import asyncio
import random
import time
from collections.abc import Collection, Iterable, Sequence

from kvlink_proto.address import Address
from kvlink_proto.v1.admin_pb2 import Finding
from kvlink_proto.v1.peer_pb2 import InspectRequest
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor.findings import advice, fault
from kvlink_sidecar.doctor.survey import CALLS_AT_ONCE, NO_LINKS, TIMEOUT, Survey
from kvlink_sidecar.rpc.peer_client import ConnectionRefused, Unreachable, WrongCluster
from kvlink_sidecar.rpc.peers import Peers, resolve

DIALS = 16  # Of seeds, and of members.
WITNESSES = 3
# The first seed of a new fleet is alone until the others start.
FIRST_FOR = 120.0


class Reach:
    def __init__(self, seeds: Sequence[Address], node: Node, peers: Peers, survey: Survey) -> None:
        self._seeds = seeds
        self._gossip = node.gossip
        self._peers = peers
        self._survey = survey
        self._started = time.monotonic()

    async def glance(self) -> list[Finding]:
        """Dials only the nodes that gossip has failed to reach, so none in a healthy cluster."""
        alone = not self._gossip.members.live
        seeds = await resolve(self._seeds) if alone else self._gossip.seeds_apart()
        return await self._dial(seeds, self._gossip.unreached())

    async def check(self, thorough: bool) -> list[Finding]:
        """Only a thorough check also dials members that gossip has reached."""
        members = self._gossip.members
        addresses = {members.by_name[name].record.address: name for name in members.live}
        resolved = await resolve(self._seeds)
        seeds = [seed for seed in resolved if seed not in addresses]
        if not thorough:
            return await self._dial(seeds, self._gossip.unreached())
        # A node that is shut out calls on the seeds, so only they know of it.
        joined = [addresses[seed] for seed in resolved if seed in addresses]
        names = {*self._gossip.unreached(), *sample(joined, DIALS), *sample(members.live, DIALS)}
        found, own = await asyncio.gather(self._dial(seeds, names), self._advertised_address())
        return found + own

    async def _dial(self, seeds: Collection[str], members: Iterable[str]) -> list[Finding]:
        own, by_name = self._gossip.record.address, self._gossip.members.by_name
        early = own in seeds and time.monotonic() - self._started < FIRST_FOR
        tries = (self._try_seed(seed, early) for seed in sample(seeds, DIALS))
        outcomes, (answers, silent) = await asyncio.gather(
            asyncio.gather(*tries), self._survey.ask(members, NO_LINKS)
        )
        found = [outcome for outcome in outcomes if outcome is not None]
        found += [finding for name in sorted(answers) for finding in answers[name].shut_out]
        if self._seeds and not seeds and not self._gossip.members.live:
            cause = f"no seed's name resolves: {', '.join(map(str, self._seeds))}"
            found.append(fault("seeds", cause, "correct --join, or the DNS record"))
        return found + [
            unreachable(name, by_name[name].record.address, why)
            for name, why in sorted(silent.items())
            if name in self._gossip.members.live
        ]

    async def _try_seed(self, address: str, early: bool) -> Finding | None:
        try:
            await self._survey.at(address, NO_LINKS, TIMEOUT)
        except WrongCluster as error:
            remedy = "give both the same --cluster, or correct --join"
            return fault("cluster", f"the seed {address} refuses this node: {error}", remedy)
        except Unreachable as error:
            if tls := await self._peers.tls_fault(address, error):
                remedy = "give all nodes a current certificate from one CA, in --tls-dir"
                return fault("tls", f"no TLS with the seed {address}: {tls}", remedy)
            # A refused connection shows that no sidecar runs there. A silent seed may be cut off.
            harmless = isinstance(error, ConnectionRefused) and (early or self._gossip.members.live)
            remedy = "start its sidecar, open its port, or correct --join"
            cause = f"the seed {address} cannot be reached: {error}"
            return (advice if harmless else fault)("seeds", cause, remedy)
        return None

    async def _advertised_address(self) -> list[Finding]:
        record, witnesses = self._gossip.record, sample(self._gossip.members.live, WITNESSES)
        request = InspectRequest(no_links=True, call_back=record.node)
        answers, _ = await self._survey.ask(witnesses, request, 2 * TIMEOUT)
        for name, answer in sorted(answers.items()):
            if why := answer.call_back_failure:
                cause = f"node {name!r} cannot reach this one at {record.address}: {why}"
                remedy = "set --advertise to an address that peers can dial, and open its port"
                return [fault("advertise", cause, remedy)]
        return []


def unreachable(name: str, address: str, why: str) -> Finding:
    cause = f"node {name!r} is a member, but cannot be reached at {address}: {why}"
    return fault("unreachable", cause, "open that port, and check its --advertise and its sidecar")


async def answering(addresses: Collection[str]) -> set[str]:
    """The APIs that take a connection. Those that are too many to try are taken to."""
    tried = sample(addresses, CALLS_AT_ONCE)
    taken = await asyncio.gather(*map(_takes_a_connection, tried))
    return set(addresses) - {at for at, yes in zip(tried, taken, strict=True) if not yes}


async def _takes_a_connection(address: str) -> bool:
    try:
        api = Address.parse(address)
        _, writer = await asyncio.wait_for(asyncio.open_connection(api.host, api.port), TIMEOUT)
    except (OSError, ValueError):
        return False
    writer.close()
    return True


def sample(items: Collection[str], count: int) -> list[str]:
    return sorted(random.sample(sorted(items), min(count, len(items))))
