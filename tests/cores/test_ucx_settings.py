"""KVLink's defaults for UCX. tests/weightless/test_connections.py shows that UCX obeys."""

import pytest

from kvlink_connector.nixl import ucx_settings

RECEIVED = "UCX_TCP_RX_SEG_SIZE"


def test_ucx_sleeps_on_its_lock_by_default():
    ucx_settings.apply(environment := {})
    assert environment["UCX_USE_MT_MUTEX"] == "y"


def test_a_users_own_settings_stand():
    own = {"UCX_TCP_CONN_NB": "n", "UCX_USE_MT_MUTEX": "n", "UCX_TCP_TX_SEG_SIZE": "8k"}
    ucx_settings.apply(environment := dict(own))
    assert environment.items() >= own.items()


@pytest.mark.parametrize("size", ["8k", "8K", "63kb", "32KB", "65535", "4096b", " 8 k"])
def test_a_buffer_that_a_peers_segment_would_overrun_is_enlarged(size, caplog):
    ucx_settings.apply(environment := {RECEIVED: size})
    assert environment[RECEIVED] == environment["UCX_TCP_TX_SEG_SIZE"] == "64k"
    assert RECEIVED in caplog.text


@pytest.mark.parametrize("size", ["64k", "65536", "128KB", "1m", None])
def test_one_that_is_large_enough_is_left_alone(size, caplog):
    """Also one that is not set here, as a file of UCX's may have a larger one."""
    ucx_settings.apply(environment := {RECEIVED: size} if size else {})
    assert (environment.get(RECEIVED), caplog.messages) == (size, [])
