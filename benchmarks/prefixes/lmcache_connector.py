"""LMCache's connector, unchanged. Name this as the module path.

It imports numba, whose library answers for any attribute, also `__dict__`. vLLM's CPU build looks
into the `__dict__` of every module's globals as it starts, and would fail there.
"""

from llvmlite.binding import ffi
from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

__all__ = ["LMCacheMPConnector"]

ffi._lib_fn_wrapper.get = lambda *_: None
