import pytest

from rig.engines import OFFICIAL, RELEASES

# For what only the newest release can do. Without SOAK_ALL, unmarked tests run only there too.
newest_only = pytest.mark.parametrize("release", OFFICIAL[-1:])
# For what differs between vLLM's releases.
both_ends = pytest.mark.parametrize("release", RELEASES)
