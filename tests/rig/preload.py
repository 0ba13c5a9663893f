"""A fork server imports this last, to do once what each engine that it forks would do."""

import gc

from vllm.distributed.nixl_utils import NixlWrapper, nixl_agent_config

# UCX spins for 0.4 s as it loads. Threads and transports come only with a backend.
NixlWrapper("preload", nixl_agent_config(backends=[])).get_plugin_params("UCX")
gc.freeze()  # Or an engine's first collection would visit, and so copy, all that is imported.
