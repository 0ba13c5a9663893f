"""The releases of vLLM that KVLink knows, and all that it relies on in them and their libraries."""

import functools
import inspect
import pkgutil
import re
from importlib import metadata
from typing import Any

import vllm
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
CONNECTOR = f"{_NIXL}.connector:NixlPullConnector"
NIXL_SCHEDULER = f"{_NIXL}.pull_scheduler:NixlPullConnectorScheduler"
NIXL_WORKER = f"{_NIXL}.pull_worker:NixlPullConnectorWorker"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
LOADER = "vllm.model_executor.model_loader.default_loader:DefaultModelLoader"
SUBCLASSED = CONNECTOR, NIXL_SCHEDULER, NIXL_WORKER
# These import the models' code, so only a worker checks them.
IN_WORKERS = WORKER, LOADER

# By class or module. Each word is one of:
#   name(a,b)   a function that KVLink overrides, wraps or calls, with its first parameters
#   name        a field
#   ~name       a function whose behaviour KVLink relies on. Only `make vllm-diff` looks at it
# `@0.33` after a word is the first release that has it.
TABLE = {
    CONNECTOR: """bind_kv_cache_manager(kv_cache_manager) build_connector_worker_meta()
        bind_connector_metadata(connector_metadata)
        get_handshake_metadata() get_transfer_results(finished_req_ids)
        get_required_kvcache_layout(vllm_config) supports_checkpoint(vllm_config)@0.36
        has_unordered_loads@0.36 requires_kv_delivery ~__init__ ~start_load_kv""",
    NIXL_SCHEDULER: """__init__(vllm_config,engine_id,kv_cache_config) shutdown()
        set_xfer_handshake_metadata(metadata) on_new_request(request) has_pending_push_work()
        get_num_new_matched_tokens(request,num_computed_tokens)
        update_state_after_alloc(request,blocks,num_external_tokens)
        build_connector_meta(scheduler_output) update_connector_output(connector_output)
        request_finished(request,block_ids) _truncate_request_for_prefill(request)
        _bounded_replay _has_mamba _heartbeat_interval _is_hma_required
        _reqs_need_recv _reqs_need_send
        is_bidirectional_kv_xfer_enabled side_channel_host side_channel_port use_host_buffer
        ~_get_remote_prefill_token_count""",
    NIXL_WORKER: """__init__(vllm_config,engine_id,kv_cache_config) shutdown()
        register_kv_caches(kv_caches) unregister_kv_caches()@0.33 restore_kv_caches()@0.33
        start_load_kv(metadata) get_transfer_results() _read_blocks_for_req(req_id,meta)
        _nixl_handshake(host,port,remote_tp_size,expected_engine_id,remote_dcp_size,remote_pp_size)
        _pop_done_transfers(transfers) _get_new_notifs() _send_heartbeats(metadata)
        _cleanup_remote_engine(engine_id,log_eviction) _cleanup_remote_engines()
        _evict_stale_engines() _add_remote_stage()@0.35
        get_kv_connector_stats() _engine_clock_offset _lease_extension _recv_failures device_id
        _recving_metadata enable_permute_local_kv enable_heterogeneous_attn_post_process
        _recving_transfers _registered_descs _remote_agents _reqs_to_process _reqs_to_send
        backend_name compat_hash dcp_size device_type nixl_backends nixl_memory_type nixl_wrapper
        pcp_dcp_sharded pcp_rank transfer_topo use_host_buffer xfer_handshake_metadata xfer_stats
        block_size _physical_blocks_per_logical_kv_block ~_apply_prefix_caching
        ~add_remote_agent ~_read_blocks ~_handle_failed_transfer ~_reap_expired_send_leases
        _sync_device_after_direct_recv(done_recving) _groups_match(engine_id)@0.36
        ~_prep_descs ~_sync_block_size_with_kernel""",
    f"{_NIXL}.base_worker": "NixlWrapper zmq_ctx(socket_type,addr)",
    f"{_NIXL}.metadata": "compute_nixl_compatibility_hash(vllm_config,attn_backend_name)",
    "vllm.distributed.kv_transfer.kv_connector.utils:TransferTopology": """
        dcp_consumer_count(remote_tp_size,remote_dcp_size) get_engine_info(remote_engine_id)""",
    "vllm.distributed.kv_transfer.kv_connector.utils": """~get_transferred_mrope_position_delta
        get_current_attn_backends(vllm_config,layer_names)""",
    "vllm.v1.attention.backends.utils": "~resolve_kv_cache_layout",
    "vllm.v1.attention.backend:AttentionBackend": "supported_kv_cache_layouts()",
    "vllm.tokenizers.registry": "cached_tokenizer_from_config(model_config)",
    "vllm.config.structured_outputs:StructuredOutputsConfig": "reasoning_parser",
    "vllm.config.cache:CacheConfig": "cache_dtype kv_cache_layout",
    "vllm.v1.request:Request": """abort_immediately all_token_ids arrival_time block_hashes
        cache_salt client_index kv_transfer_params lora_request max_tokens mm_features
        mrope_position_delta@0.35 num_computed_tokens num_in_flight_tokens num_preemptions
        prefill_token_ids@0.34 prompt_embeds
        prompt_is_token_ids streaming_queue trace_headers update_block_hashes()
        ~skip_reading_external_kv""",
    "vllm.v1.engine:EngineCoreRequest": "data_parallel_rank external_req_id",
    "vllm.v1.engine:EngineCoreRequestType": "ADD",
    "vllm.v1.engine:EngineCoreOutputs": "finished_requests outputs scheduler_stats",
    "vllm.v1.engine.input_processor:InputProcessor": "~assign_request_id",
    "vllm.v1.engine.parallel_sampling:ParentRequest": "~get_child_info ~get_outputs",
    "vllm.v1.engine.output_processor:OutputProcessor": "~process_outputs",
    "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion": """~_create_completion
        ~request_output_to_completion_response""",
    "vllm.v1.core.sched.scheduler:Scheduler": """encoder_cache_mismatch_reqs prefix_replay_tokens
        connector defer_block_free ec_connector finished_req_ids parallel_config pause_state
        running waiting async_kv_waiting@0.34 deferred_waiting get_request_counts()
        _enqueue_waiting_request(request) _request_remaining_blocks(request)
        ~add_request ~finish_requests ~has_requests ~_admits_inflight_kv_load@0.34
        requests get_num_unfinished_requests() ~schedule ~_connector_finished
        update_from_output(scheduler_output) failed_recving_kv_req_ids kv_cache_manager vllm_config
        ~_handle_failed_recving ~_handle_invalid_blocks ~_update_waiting_for_remote_kv
        ~_update_from_kv_xfer_finished""",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": """block_pool coordinator
        evict_blocks(block_ids) cache_blocks(request,num_computed_tokens)
        allocate_slots(request,num_new_tokens,num_new_computed_tokens,new_computed_blocks,
            num_lookahead_tokens,num_external_computed_tokens,delay_cache_blocks)
        get_block_ids_for_computed_tokens(request_id,num_computed_tokens)""",
    "vllm.v1.core.block_pool:BlockPool": """blocks free_block_queue hash_block_size
        cache_full_blocks(request,blocks,num_cached_blocks,num_full_blocks,block_size,
            kv_cache_group_id)
        cache_partial_block(request,block,num_tokens,kv_cache_group_id,block_size)
        _remove_cached_block_hashes(block) reset_prefix_cache() touch(blocks)
        free_blocks(ordered_blocks) get_cached_block(block_hash,kv_cache_group_ids)
        num_hash_lookahead_tokens@0.33 ~get_new_blocks ~move_block_hashes""",
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": """block_size
        get_num_skipped_tokens(num_computed_tokens)""",
    f"{_NIXL}.metadata:NixlConnectorMetadata": """add_new_req_to_recv(request_id,local_block_ids,
        kv_transfer_params,local_num_computed_blocks,awaiting_kvs)""",
    "vllm.v1.core.kv_cache_utils": """get_kv_cache_capacity(vllm_config,kv_cache_config)
        ~get_request_block_hasher ~generate_block_hash_extra_keys""",
    "vllm.v1.kv_cache_interface:KVCacheConfig": """select_transfer_block_ids(block_ids)
        transfer_group_ids""",
    "vllm.v1.engine.core:EngineCore": """collective_rpc(method) set_weight_version(weight_version)
        add_lora(lora_request) remove_lora(lora_id) preprocess_add_request(request)
        add_request(request) abort_requests(request_ids) batch_queue_size""",
    "vllm.v1.engine.core:EngineCoreProc": """output_queue publish_dp_lb_stats shutdown_state
        input_queue _process_input_queue() ~_handle_shutdown ~pause_scheduler ~run_busy_loop""",
    "vllm.v1.executor.abstract:Executor": "is_sleeping",
    "vllm.v1.core.sched.request_queue:RequestQueue": """prepend_request(request)
        remove_requests(requests)""",
    "vllm.config.scheduler:SchedulerConfig": "max_num_inflight_kv_loads@0.34",
    "vllm.v1.core.sched.interface:PauseState": "PAUSED_ALL UNPAUSED",
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector": """_connectors
        ~get_num_new_matched_tokens ~update_state_after_alloc""",
    "vllm.config.vllm:VllmConfig": """__post_init__() instance_id max_concurrent_batches
        offload_config""",
    "vllm.config.parallel:ParallelConfig": """data_parallel_index enable_eplb worker_extension_cls
        data_parallel_backend data_parallel_size_local""",
    "vllm.engine.arg_utils": "EngineArgs",
    "vllm.config.offload:PrefetchOffloadConfig": "offload_group_size",
    "vllm.envs": "VLLM_CACHE_ROOT VLLM_KV_CACHE_LAYOUT VLLM_USE_MODELSCOPE",
    "vllm.lora.request": "_TensorLoRARequest@0.35",
    "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager": "~add_adapter ~_load_adapter",
    "vllm.model_executor.parameter:SharedWeightParameter": "~__init__",
    "vllm.v1.worker.worker_base:WorkerBase": "apply_model(fn) execute_model(scheduler_output)",
    "vllm.config.model:ModelConfig": """_apply_dict_overrides(config,overrides) _hf_config_revision
        hf_config hf_config_path hf_overrides hf_text_config hf_token is_moe model_weights
        checkpoint_prepare_on_startup@0.36""",
    "vllm.transformers_utils.config": """get_config(model,trust_remote_code,revision,code_revision,
        config_format)""",
    "transformers:PreTrainedConfig": "model_type rope_parameters to_dict()",
    "huggingface_hub": "snapshot_download(repo_id)",
    "vllm.multimodal.registry:MultiModalRegistry": """get_processing_info(model_config)
        create_processor(model_config)""",
    "vllm.multimodal.processing:BaseMultiModalProcessor": "get_dummy_mm_inputs(mm_counts)",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "data is_metadata_only@0.35",
    WORKER: """compile_or_warm_up_model() get_model() reload_weights() reset_weights()
        start_weight_update() update_weights(update_info) finish_weight_update() sleep(level)
        discard(tags) wake_up(tags) add_lora(lora_request) remove_lora(lora_id) list_loras()""",
    LOADER: "_prepare_weights(model_name_or_path,subfolder,revision,fall_back_to_pt)",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "~reload_weights",
    "vllm.v1.worker.gpu.kv_connector:ActiveKVConnector": "~pre_forward ~post_forward ~poll",
}
_WORD = re.compile(r"(?P<soft>~)?(?P<name>\w+)(\((?P<parameters>[^)]*)\))?(@(?P<since>[\d.]+))?")


class UnsupportedVllm(ImportError):
    def __init__(self, what: str) -> None:
        super().__init__(f"KVLink cannot run on vLLM {vllm.__version__}: {what}. {tested_on()}")


@functools.cache
def _tested() -> SpecifierSet:
    """The range is stated once, in pyproject.toml, where pip reads it too."""
    needs = map(Requirement, metadata.requires("kvlink") or ())
    return next(need.specifier for need in needs if need.name == "vllm")


def tested_on() -> str:
    oldest, beyond = sorted(Version(bound.version) for bound in _tested())
    return f"KVLink has been tested with vLLM {oldest} to {beyond.major}.{beyond.minor - 1}"


def is_tested() -> bool:
    """A patch release counts, as `check` still applies. A build of vLLM's main does not."""
    try:
        return _tested().contains(Version(vllm.__version__), prereleases=False)
    except InvalidVersion:
        return False


def is_from(release: str) -> bool:
    """A version that cannot be read is taken for the newest."""
    found = re.match(r"\d+\.\d+", vllm.__version__)
    return not found or Version(found[0]) >= Version(release)


def words(path: str) -> list[re.Match[str]]:
    return list(_WORD.finditer(TABLE[path]))


def check(path: str, target: object = None) -> None:
    """Raises unless the class or module at `path`, or else `target`, is as the table says."""
    for word in (
        word for word in words(path) if not word["soft"] and is_from(word["since"] or "0")
    ):
        try:
            target = target or pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise UnsupportedVllm(f"it has no {path} ({error})") from error
        name, wanted = word["name"], re.findall(r"\w+", word["parameters"] or "")
        if not (hasattr(target, name) or (word["parameters"] is None and _sets(target, name))):
            raise UnsupportedVllm(f"{path} has no {name}")
        found = [*inspect.signature(getattr(target, name)).parameters] if wanted else []
        if [each for each in found if each != "self"][: len(wanted)] != wanted:
            raise UnsupportedVllm(f"{path}.{name} takes {found}")


def _sets(kind: Any, field: str) -> bool:
    """Whether a method of the class names the field. No instance exists before the weights do."""
    members = (member for base in getattr(kind, "__mro__", ()) for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(field in function.__code__.co_names for function in functions)
