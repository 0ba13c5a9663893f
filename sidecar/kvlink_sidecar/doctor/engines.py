"""Checks of one engine, and of whether two engines can pair. Sans-IO."""

from collections.abc import Iterator

from kvlink_proto.pairing import (
    UNKNOWN_WEIGHTS,
    meant_to_pair,
    obstacle,
    same_weights,
    shares_prefixes,
)
from kvlink_proto.v1.admin_pb2 import EngineState, Finding, LinkInfo
from kvlink_proto.v1.engine_pb2 import LINK_CAUSE_PROFILE
from kvlink_proto.v1.record_pb2 import ROLE_KV_PRODUCER, ROLE_REPLICA
from kvlink_sidecar.core.directory import Engine
from kvlink_sidecar.core.node import Node
from kvlink_sidecar.doctor import prefixes
from kvlink_sidecar.doctor.findings import advice, fault, pair_of
from kvlink_sidecar.doctor.links import of_links


def of_local_engines(node: Node) -> Iterator[Finding]:
    directory = node.directory
    for engine in directory.engines.values():
        if node.name in engine.nodes:
            yield from of_engine(engine)
    for entry in node.agents.schedulers.values():
        if entry.incarnation in directory.retired:
            cause = f"engine {entry.engine_id!r} lacks a rank: a worker has exited, or it is asleep"
            yield fault("ranks", cause, "wake it, or restart the whole engine")
    workers = node.planner.readers.values()
    sources = (each for each in workers if each.profile.serves or each.profile.prefix_scheme)
    for engine_id, why in {r.engine_id: r.unprotected for r in sources if r.unprotected}.items():
        yield advice(
            "unprotected",
            f"engine {engine_id!r} can crash if a peer dies while it reads over TCP: {why}",
            "use a tested build of NIXL with kvlink_patch_ucx on, or keep its links off TCP",
        )
    listed = {entry.engine_id for entry in node.agents.engines()}
    listed |= {entry.engine_id for entry in node.agents.loading.values()}
    for engine_id, nodes in directory.unclaimed().items():
        if node.name in nodes and engine_id not in listed:
            yield advice(
                "ranks",
                f"engine {engine_id!r} has workers here that no scheduler has listed",
                "if it is not still starting, run `kvlink doctor` on the node of its scheduler",
            )


def of_local_pairs(node: Node) -> Iterator[Finding]:
    """Only advice, which no metric shows. So a scrape need not visit every pair."""
    everyone = node.directory.engines.values()
    for engine in (each for each in everyone if node.name in each.nodes):
        for source in everyone:
            if source.vouched_for and meant_to_pair(engine.entry.profile, source.entry.profile):
                yield from of_quantization(engine, source)


def of_engine(engine: Engine) -> Iterator[Finding]:
    entry = engine.entry
    if missing := [rank for rank in entry.ranks if rank.payload_hash not in engine.homes]:
        names = ", ".join(f"pp{rank.pp_rank}-tp{rank.tp_rank}" for rank in missing)
        yield fault(
            "ranks",
            f"engine {entry.engine_id!r} lacks rank {names}: no member lists that worker",
            "on that worker's node, start the sidecar and have it join this cluster",
        )
    elif engine.state == EngineState.ENGINE_STATE_UNREACHABLE:
        yield fault(
            "ranks",
            f"engine {entry.engine_id!r} takes no new links: the sidecar of one of its nodes "
            f"({', '.join(engine.nodes)}) is dead or has left",
            "start that sidecar; `kvlink nodes` shows which",
        )
    if entry.profile.weights == UNKNOWN_WEIGHTS:
        replica = entry.profile.role == ROLE_REPLICA  # It serves as well as it would alone.
        loss = "shares no prefixes" if replica else "pairs with no other"
        yield (advice if replica else fault)(
            "weights",
            f"engine {entry.engine_id!r} {loss}, as its weights are unknown: "
            f"{entry.profile.weights_error or 'its log has the cause'}",
            "mend that, and reload the weights or restart the engine; or name the weights, by "
            "POST /update_weight_version or kvlink_weights_id",
        )
    if entry.profile.reads and entry.profile.load_failure_policy == "fail":
        yield advice(
            "policy",
            f"engine {entry.engine_id!r} answers a failed load with an error",
            'set "kv_load_failure_policy": "recompute" in its --kv-transfer-config',
        )


def only_for_prefixes(reader: Engine, holder: Engine) -> bool:
    """Not a prefiller and a decoder, which are more likely to be named in the wrong order."""
    roles = {reader.entry.profile.role, holder.entry.profile.role}
    return reader is not holder and (ROLE_REPLICA in roles or roles == {ROLE_KV_PRODUCER})


def of_pairing(decoder: Engine, prefiller: Engine) -> Iterator[Finding]:
    reader, source = decoder.entry, prefiller.entry
    pair = pair_of(reader.engine_id, source.engine_id)
    if only_for_prefixes(decoder, prefiller):
        if not shares_prefixes(reader.profile, source.profile):
            cause = f"{pair} shares no prefixes: {prefixes.difference(reader, source)}"
            yield fault(prefixes.CHECK, cause, prefixes.AGREE)
    elif decoder is prefiller or not (reader.profile.reads and source.profile.serves):
        remedy = "name the decoder first and then the prefiller, and check each one's kv_role"
        yield fault("roles", f"{pair}: the first does not read from the second", remedy)
    elif reason := obstacle(reader.profile, source.profile):
        link = LinkInfo(decoder=reader.engine_id, prefiller=source.engine_id, reason=reason)
        link.cause = LINK_CAUSE_PROFILE
        yield from of_links([link])


def of_quantization(decoder: Engine, prefiller: Engine) -> Iterator[Finding]:
    reader, source = decoder.entry.profile, prefiller.entry.profile
    if same_weights(reader, source) and reader.quantization != source.quantization:
        yield advice(
            "quantization",
            f"{pair_of(decoder.entry.engine_id, prefiller.entry.engine_id)} has one checkpoint, "
            f"with quantization {reader.quantization or 'none'!r} on the decoder and "
            f"{source.quantization or 'none'!r} on the prefiller, so their KV differs a little",
            "if that is not meant, give both the same --quantization",
        )
