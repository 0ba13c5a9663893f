import pytest

from rig.engines import OFFICIAL

# For what does not differ between vLLM's releases, or what only the newest can do.
newest_only = pytest.mark.parametrize("release", OFFICIAL[-1:])
