import os

import pytest

from rig.engines import OFFICIAL, RELEASES

# For what does not differ between vLLM's releases, or what only the newest can do.
newest_only = pytest.mark.parametrize("release", OFFICIAL[-1:])
# For tests that take minutes.
soak = pytest.mark.parametrize("release", RELEASES if os.environ.get("SOAK_ALL") else RELEASES[-1:])
