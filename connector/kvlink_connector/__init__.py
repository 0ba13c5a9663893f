"""KVLink's connector for vLLM: name it in `kv_connector_module_path`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvlink_connector.seam.pull.connector import NixlConnector

__all__ = ["NixlConnector"]


def __getattr__(name: str) -> object:
    """vLLM asks for the class as it builds its config, which is before it loads any weights."""
    # The imports are late, so that the modules that do not need vLLM import without it.
    if name in ("NixlConnector", "NixlPullConnector", "NixlPushConnector"):
        from kvlink_connector.seam.hooks import config_being_built, refuse_untested_release

        refuse_untested_release()
        from kvlink_connector.seam.checkpoint import note_start
        from kvlink_connector.seam.early import require_sidecar
        from kvlink_connector.seam.kv_settings import config_is_stale
        from kvlink_connector.seam.pull.connector import NixlConnector

        if vllm_config := config_being_built():
            require_sidecar(vllm_config)
            note_start(vllm_config, config_is_stale)
        return NixlConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
