import re
from pathlib import Path

import pytest

from kvlink_connector.settings import read_settings
from kvlink_proto.address import Address
from kvlink_sidecar.daemon import config
from kvlink_sidecar.errors import StartupError
from rig.processes import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text="", flags=None, **environ):
        (tmp_path / "sidecar.toml").write_text(text)
        return config.load(flags or {}, environ, str(tmp_path / "sidecar.toml"))

    return load


def test_a_flag_wins_over_a_variable_and_a_variable_over_the_file(load):
    text = 'max_links = 1\ncluster = "file"\nnode_name = "file"'
    settings = load(text, {"max_links": "3"}, KVLINK_MAX_LINKS="2", KVLINK_CLUSTER="variable")
    assert (settings.max_links, settings.cluster, settings.node_name) == (3, "variable", "file")


def test_the_sample_config_changes_nothing_and_is_valid_with_every_line_on(load):
    sample = (ROOT / "systemd/sidecar.toml").read_text()
    assert load(sample) == config.Settings()
    lines = re.findall(r"^#(\w+ = .*)", sample, re.MULTILINE)
    assert {line.split()[0] for line in lines} == set(config.SETTINGS) - {"agent_threads"}
    assert load("\n".join(lines)).advertise == Address("10.0.0.5", 7410)


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ('\ufeffmax-links = "8"\r\n', "max_links", 8),
        ('join = "[::1]:1"', "join", (Address("::1", 1),)),
        ('join = ["a:1, b:2", "c:3"]', "join", tuple(map(Address, "abc", [1, 2, 3]))),
        ('agent_progress_delay = "50ms"', "agent_progress_delay", 0.05),
        ("agent_progress_delay = 0.00005", "agent_progress_delay", 0.00005),
        ('agent_backends = "ucx"', "agent_backends", ("UCX",)),
        ("agent_threads = 0", "agent_threads", 0),
        ('insecure = "True"', "insecure", True),
        ('listen = "7000"', "listen", Address("127.0.0.1", 7000)),
        ("metrics_listen = 7000", "metrics_listen", Address("127.0.0.1", 7000)),
        ('metrics_listen = ":7000"', "metrics_listen", Address("0.0.0.0", 7000)),
        ('metrics_listen = "[::1]"', "metrics_listen", Address("::1", 7411)),
        ('join = "seeds"', "join", (Address("seeds", 7410),)),
        ('agent_progress_delay = "5s"', "agent_progress_delay", 5),
        ("agent_progress_delay = 5", "agent_progress_delay", 5),
        ("Max_Links = 8", "max_links", 8),
        ('insecure = "on"', "insecure", True),
        ('socket = "unix:///run/k.sock"', "socket", "/run/k.sock"),
        ('socket = "unix:/run/k.sock"', "socket", "/run/k.sock"),
        ('socket = "~/k.sock"', "socket", f"{Path.home()}/k.sock"),
        ('tls_dir = "$HOME/tls"', "tls_dir", f"{Path.home()}/tls"),
        ('log_format = "JSON"', "log_format", "json"),
    ],
)
def test_values_as_people_type_them(load, text, key, value):
    assert getattr(load(text), key) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_link = 3", r"unknown key 'max_link' in .*sidecar.toml; did you mean 'max_links'"),
        ("max_links = -1", "bad value -1 for max_links in "),
        ("max_links = true", "expected a whole number"),
        ("max_links = 1\nmax-links = 2", "max_links is set twice"),
        ("listen = 70000", "expected HOST:PORT"),
        ("listen = true", "expected HOST:PORT"),
        ('join = "fd00::5:7410"', "expected HOST:PORT"),
        ("join = [true]", "expected text"),
        ("[sidecar]\nmax_links = 1", r"use no \[tables\]"),
        ("peers = 1", "did you mean 'join'"),
        ("seeds = 1", "did you mean 'join'"),
        ("port = 1", "did you mean 'listen'"),
        ("metrics_port = 1", "did you mean 'metrics_listen'"),
        ("pool = 1", "it is the connector's"),
        ("colour = 1", "--help` lists the settings"),
        ("listen = ", "not valid TOML.*line 1|end of document"),
        ('join = "0.0.0.0:7410"', "an address that can be dialled"),
        ('join = "192.0.2.1:7410"', "192.0.2.1:7410 is beyond loopback"),
        ('listen = "[::]:7410"\ninsecure = true', "set --advertise"),
        ('tls_dir = "x"\ninsecure = true', "contradict"),
        ("agent_progress_delay = 100", "at most 10s"),
        ('node_name = "a\\nb"', "printable text"),
    ],
)
def test_a_bad_file_names_its_fault(load, text, cause):
    with pytest.raises(StartupError, match=cause):
        load(text)


def test_stray_variables_and_relative_paths_are_warned_of_and_those_of_kubernetes_are_not(load):
    injected = {
        f"{service}_{name}": "tcp://10.0.0.1:7410"
        for service in ("KVLINK", "KVLINK_SEEDS")
        for name in ("PORT", "SERVICE_HOST", "SERVICE_PORT_PEERS", "PORT_7410_TCP_ADDR")
    }
    assert load(KVLINK_ROUTER_API_KEY="secret", **injected).warnings == ()
    settings = load('socket = "k.sock"', KVLINK_SEEDS="a", KVLINK_PORT="7", kvlink_cluster="c")
    assert (settings.join, settings.cluster) == ((), "default")
    *variables, path = settings.warnings
    assert [re.findall("'(.*?)'", warning) for warning in variables] == [
        ["KVLINK_PORT", "KVLINK_LISTEN"],
        ["KVLINK_SEEDS", "KVLINK_JOIN"],
        ["kvlink_cluster", "KVLINK_CLUSTER"],
    ]
    assert path.endswith(f"is a relative path, which here means '{Path.cwd()}/k.sock'")


@pytest.mark.parametrize(
    "extra",
    [
        *({key: "east"} for key in ("kvlink-pool", "KVLINK_POOL", "kvlinkPool", "kvlink.pool")),
        *({"kvlink": {key: "east"}} for key in ("pool", "kvlink_pool")),
    ],
)
def test_a_connector_key_as_people_spell_it(extra):
    settings = read_settings(extra)
    assert (settings.pool, len(settings.warnings)) == ("east", 1)
    assert "is taken for kvlink_pool" in settings.warnings[0]


@pytest.mark.parametrize(
    ("extra", "warning"),
    [
        ({"pool": "east"}, "did you mean 'kvlink_pool'"),
        ({"KVLINK_POOOL": "east"}, "did you mean 'kvlink_pool'"),
        ({"kvlink": "east"}, "use kvlink_socket, kvlink_pool"),
        ({"kvlink-pool": "east", "kvlink_pool": "default"}, "kvlink_pool is set as well"),
        ({"kvlink-pool": ""}, "bad kv_connector_extra_config"),
    ],
)
def test_a_connector_key_that_cannot_be_taken_still_lets_the_engine_start(extra, warning):
    settings = read_settings(extra)
    assert (settings.pool, len(settings.warnings)) == ("default", 1)
    assert f"is ignored: {warning}" in settings.warnings[0]


def test_the_connector_warns_of_a_variable_in_place_of_a_key(monkeypatch):
    for name in "KVLINK_POOL", "KVLINK_JOIN", "KVLINK_SERVICE_HOST", "KVLINK_PORT":
        monkeypatch.setenv(name, "east")
    (warning,) = read_settings({"num_threads": 2, "backends": ["UCX"]}).warnings
    assert warning.startswith("the variable 'KVLINK_POOL' is ignored: set kvlink_pool")


def test_the_connectors_values_as_people_type_them():
    typed = {"kvlink_startup_timeout": "2m", "kvlink_lookup_timeout": "500 ms"}
    settings = read_settings(typed | {"kvlink_socket": "unix:///run/k.sock"})
    assert (settings.startup_timeout, settings.lookup_timeout) == (120, 0.5)
    assert (settings.socket, settings.warnings) == ("/run/k.sock", ())


def test_the_connectors_socket_comes_from_its_key_then_the_variable(monkeypatch):
    monkeypatch.delenv("KVLINK_SOCKET", raising=False)
    assert read_settings({"num_threads": 2}).socket == "/run/kvlink/sidecar.sock"
    monkeypatch.setenv("KVLINK_SOCKET", "/variable")
    assert read_settings({}).socket == "/variable"
    assert read_settings({"kvlink_socket": "/key"}).socket == "/key"


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"kvlink_sock": "/s"}, "did you mean 'kvlink_socket'"),
        ({"kvlink_lookup_timeout": 0}, "kvlink_lookup_timeout"),
        ({"kvlink_startup_timeout": "soon"}, "kvlink_startup_timeout"),
        ({"kvlink_weights_id": " "}, "kvlink_weights_id ' ' names no weights"),
        ({"kvlink_weights_id": "unknown"}, "names no weights"),
        ({"kvlink_weights_id": 1.10}, "kvlink_weights_id"),
        ({"transfer_mode": "psuh"}, "bad transfer_mode 'psuh': expected 'pull' or 'push'"),
        ({"transfer_mode": " Push", "push_registration_timeout": "soon"}, "bad push_registration"),
    ],
)
def test_a_bad_connector_key_is_named(extra, cause):
    with pytest.raises(ValueError, match=cause):
        read_settings(extra)


@pytest.mark.parametrize("typed", ["gpu-1:8000", " GPU-1:8000\n", "HTTP://gpu-1:8000/v1/"])
def test_an_http_address_as_people_type_it(typed):
    assert read_settings({"kvlink_http_address": typed}).http_address == "gpu-1:8000"


@pytest.mark.parametrize(
    ("typed", "dp_rank", "api"),
    [
        ("gpu-1:8000", 3, ("", "gpu-1:8000")),
        ("HTTPS://gpu-1:8000/v1/", 0, ("https", "gpu-1:8000")),
        ("grpc://[fd00::5]:50051", 0, ("grpc", "[fd00::5]:50051")),
        ("http://gpu-1:8000-8003/", 3, ("", "gpu-1:8003")),
        ("https://gpu-2:8000-8003", 5, ("https", "gpu-2:8001")),  # The second node's second rank.
    ],
)
def test_an_api_with_a_scheme_or_a_port_for_each_rank(typed, dp_rank, api):
    assert read_settings({"kvlink_http_address": typed}).api(dp_rank) == api


@pytest.mark.parametrize(
    "typed",
    ["", "8000", "gpu-1", "0.0.0.0:8000", "ftp://gpu-1:8000", 8000, "a:8000-7999", "a:9-65536"],
)
def test_an_http_address_that_no_router_could_use(typed):
    with pytest.raises(ValueError, match="kvlink_http_address"):
        read_settings({"kvlink_http_address": typed})


@pytest.mark.parametrize(
    "typed", [["rdma", "NVLink"], "rdma,nvlink", " NVLINK, rdma ", "rdma nvlink"]
)
def test_transports_as_people_type_them(typed):
    assert read_settings({"kvlink_transports": typed}).transports == {"rdma", "nvlink"}
    assert read_settings({"kvlink_transports": "any"}).transports is None


@pytest.mark.parametrize("typed", ["", [], "roce", ["rdma", "unknown"], 1])
def test_a_transport_that_is_none_is_refused_with_those_that_are(typed):
    with pytest.raises(ValueError, match="expected some of rdma, efa, nvlink, shm, tcp"):
        read_settings({"kvlink_transports": typed})


@pytest.mark.parametrize(
    ("extra", "seconds"),
    [
        ({}, 480),
        ({"decoder_kv_blocks_ttl": 60}, 60),
        ({"decoder_kv_blocks_ttl": 60, "push_registration_timeout": 9}, 9),
    ],
)
def test_a_push_request_waits_for_its_other_leg_as_long_as_stocks_does(extra, seconds):
    assert read_settings(extra, push_class=True).leg_timeout == seconds
