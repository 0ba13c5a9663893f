import pytest


@pytest.fixture
def nodes(weightless):
    """The prefiller's sidecar and the decoder's."""
    first = weightless.sidecar("node-p")
    return first, weightless.sidecar("node-d", join=first)
