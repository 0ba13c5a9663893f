from rig.releases import CANDIDATE

PREFILL = {
    # What vLLM's own proxy sends to a prefiller.
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


def push_legs(transfer_id, **prefiller):
    """What vLLM's proxy for push mode sends to the prefiller, and at once to the decoder."""
    named = {"remote_engine_id": "P", "remote_host": "127.0.0.1", "remote_port": 1, "tp_size": 1}
    legs = PREFILL, {"do_remote_decode": False, "do_remote_prefill": True} | named | prefiller
    return [leg | {"transfer_id": transfer_id} for leg in legs]


def transfer_config(engine_id, role, socket, module="kvlink_connector", policy="fail", **extra):
    """The policy is `fail` unless a test says otherwise, since `recompute` hides a broken read."""
    if CANDIDATE and module:
        extra["kvlink_untested_vllm"] = True
    return {
        "enable_permute_local_kv": extra.pop("permute", False),
        "engine_id": engine_id,
        "kv_buffer_device": "cpu",
        "kv_connector": extra.pop("connector", "NixlConnector"),
        "kv_connector_extra_config": ({"kvlink_socket": str(socket)} if socket else {}) | extra,
        "kv_connector_module_path": module,
        "kv_load_failure_policy": policy,
        "kv_role": role,
    }
