import os
import shutil
import tempfile
from pathlib import Path

import pytest

from rig import images
from rig.cluster import PROGRAMS, cluster
from rig.programs import need


@pytest.fixture(scope="session")
def kubernetes():
    need(*PROGRAMS)
    if os.geteuid() != 0:
        pytest.skip("needs root")
    folder = Path(tempfile.mkdtemp(prefix="kvlink-"))
    try:
        archives = images.build_all(folder)
        with cluster(folder) as made:
            made.start_nodes(archives)
            yield made
    finally:
        for log in *folder.glob("*.log"), *folder.glob("*/*.log"):
            shutil.copy(log, images.CACHE / "-".join(log.relative_to(folder).parts))
        shutil.rmtree(folder)
