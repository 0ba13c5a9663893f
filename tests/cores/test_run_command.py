"""What `kvlink run` makes of a command line."""

import json
import shlex

import pytest

from kvlink_connector.settings import read_settings
from kvlink_proto.address import Address
from kvlink_proto.command import LOCAL_RANKS, MULTI_PORT, BadCommand, read
from kvlink_sidecar.run.address import api_address
from kvlink_sidecar.run.transfer import Connector

FLAG, EXTRA = "--kv-transfer-config", "kv_connector_extra_config"
OURS = {
    "kv_connector": "NixlConnector",
    "kv_connector_module_path": "kvlink_connector",
    "kv_role": "kv_consumer",
    "kv_load_failure_policy": "recompute",
    EXTRA: {},
}
OTHER = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}


def serve(flags):
    return read(shlex.split(f"vllm serve M {flags}"))


def transfer(flags, role="decode"):
    """Without its id, which must be the one that is drained."""
    connector = Connector(command := serve(flags), role)
    flag, config = command.line()[-2], json.loads(command.line()[-1])
    assert (flag, config.pop("engine_id")) == (FLAG, connector.engine_id)
    return config


def given(**config):
    return f"{FLAG} {shlex.quote(json.dumps(config))}"


def multi(*children, **config):
    return given(kv_connector="MultiConnector", **{EXTRA: {"connectors": children}}, **config)


def address(flags, sidecar="127.0.0.1:7410"):
    return api_address(serve(flags).flags, lambda: Address.parse(sidecar))


@pytest.mark.parametrize(
    ("flags", "kv_role"),
    [
        ("", "kv_both"),
        ("-pp 1 --prefill-context-parallel-size=1 -tp 2 --prefix-match-unit 2", "kv_both"),
        ("-pp 2", "kv_producer"),
        ("-pcp=2", "kv_producer"),
        (f"--pipeline_parallel 2 {FLAG}.kv_role kv_both", "kv_producer"),
        ("--prefill-context-parallel-size 4", "kv_producer"),
    ],
)
def test_a_replica_has_the_kv_role_that_vllm_allows_it(flags, kv_role):
    assert transfer(flags, "replica") == OURS | {
        "kv_role": kv_role,
        EXTRA: {"kvlink_replica": True},
    }
    assert " ".join(serve(flags).words).endswith(flags.partition(f" {FLAG}")[0])


def test_a_replicas_key_contradicts_another_role():
    with pytest.raises(BadCommand, match="kvlink_replica contradicts --role decode"):
        transfer(f"{FLAG}.{EXTRA}.kvlink_replica true")


def test_a_bare_command_gets_the_connector_and_an_id_of_its_own():
    assert transfer("") == OURS
    assert transfer("", "prefill") == OURS | {"kv_role": "kv_producer"}
    assert Connector(serve(""), "decode").engine_id != Connector(serve(""), "decode").engine_id


@pytest.mark.parametrize(
    "line",
    [
        "/opt/my\\ env/bin/vllm serve --model=M -tp 2 --port=1 -cc.mode 3 --hf-overrides.a.b '{}'",
        "numactl -N 0 vllm serve M --served-model-name a serve --ho x --chat-template '--port 1'",
        "python -m vllm.entrypoints.cli.main serve M --kv-cache-dtype fp8 --api-key ''",
    ],
)
def test_everything_else_is_passed_through(line):
    assert read(words := shlex.split(line)).line()[:-2] == words


@pytest.mark.parametrize(
    "flags",
    [
        f"""{FLAG} '{{"{EXTRA}": {{"n": 2048, "s": "2K"}}}}'""",
        f"""--kv_transfer_config='{{"{EXTRA}": {{"n": 2K, "s": "2K"}}}}'""",
        f"""--kv-transfer '{{"{EXTRA}": {{"n": 2.048k, "s": "2K"}}, "kv_role": null}}'""",
        f"""{FLAG}.{EXTRA}.n 2K --kv_transfer_config.{EXTRA}.s='"2K"'""",
        f"""{FLAG}.{EXTRA} '{{"n": 2048}}' {FLAG} '{{"{EXTRA}": {{"s": "2K"}}}}'""",
        f"""{given(kv_port=1)} {given(kv_role="kv_both", **{EXTRA: {"n": 2048, "s": "2K"}})}""",
    ],
)
def test_the_users_config_is_kept_however_it_is_typed(flags):
    assert transfer(flags) == OURS | {EXTRA: {"n": 2048, "s": "2K"}}
    assert serve(f"-tp 2 {flags} -pp 2").words[3:] == ["-tp", "2", "-pp", "2"]


def test_dotted_flags_take_text_and_lists():
    flags = f"{FLAG}.{EXTRA}.a+ x,y {FLAG}.{EXTRA}.a+=z {FLAG}.kv_load_failure_policy=fail"
    assert transfer(flags) == OURS | {EXTRA: {"a": [*"xyz"]}, "kv_load_failure_policy": "fail"}
    assert Connector(serve(f"{FLAG}.engine_id 7"), "decode").engine_id == "7"


@pytest.mark.parametrize("flag", ["--config ", "--config="])
@pytest.mark.parametrize("value", ["\n  kv_port: 1", """ '{"kv_port": 1}'"""])
def test_a_config_file_counts_unless_a_flag_replaces_it(tmp_path, flag, value):
    text = f"host: 10.0.0.5\nport: 81\nheadless: false\nkv_transfer_config:{value}"
    (path := tmp_path / "a.yaml").write_text(text)
    assert serve(f"{flag}{path}").words[3:] == ["--config", str(path)]
    assert transfer(f"{flag}{path}") == OURS | {"kv_port": 1}
    assert transfer(f"{given()} {flag}{path}") == OURS
    assert address(f"{flag}{path}") == "10.0.0.5:81"
    assert address(f"--port 82 {flag}{path}") == "10.0.0.5:82"


def test_in_a_multi_connector_kvlink_takes_the_place_of_nixl_or_comes_first():
    def expected(*children):
        whole = {"kv_connector": "MultiConnector", "kv_load_failure_policy": "recompute"}
        return whole | {"kv_role": "kv_consumer", EXTRA: {"connectors": [*children]}}

    assert transfer(multi(OTHER)) == expected(OURS, OTHER)
    stock = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    assert transfer(multi(OTHER, stock)) == expected(OTHER, OURS)
    named = serve(multi(stock | {"engine_id": "inner"}, engine_id="outer"))
    assert Connector(named, "decode").engine_id == "inner"


@pytest.mark.parametrize(
    "extra",
    [
        {"kvlink_socket": "/s"},
        {"KVLINK-SOCKET": "/s"},
        {"kvlink": {"socket": "/s"}},
        {"socket": "/other", "kvlink_socket": "/s"},
    ],
)
def test_the_socket_to_drain_by_is_the_one_that_the_connector_takes(extra):
    connector = Connector(serve(given(**{EXTRA: extra})), "decode")
    assert connector.get("socket") == read_settings(extra).socket == "/s"


@pytest.mark.parametrize(
    ("flags", "sidecar", "expected"),
    [
        ("", "127.0.0.1:7410", "127.0.0.1:8000"),
        ("--host 0.0.0.0 --por=81", "localhost:7410", "127.0.0.1:81"),
        ("--host ::", "127.0.0.1:7410", "127.0.0.1:8000"),
        ("--host=fd00::5 --port 81 --port 82", "never asked", "[fd00::5]:82"),
        ("--host gpu-1", "never asked", "gpu-1:8000"),
        ("--host a --ssl_certfile=c --ssl-keyfile k", "never asked", "https://a:8000"),
        ("--grpc --host a", "never asked", "grpc://a:8000"),
        ("--host a -dpm -dpl 4 --data-parallel-size 8", "never asked", "a:8000-8003"),
        (f"--host a --{MULTI_PORT} --{LOCAL_RANKS}=2 -dp 8", "never asked", "a:8000-8001"),
        ("--host a -dpl=4", "never asked", "a:8000"),
    ],
)
def test_the_address_follows_from_the_flags_and_the_sidecar(flags, sidecar, expected):
    assert address(flags, sidecar) == expected
    assert read_settings({"kvlink_http_address": expected}).http_address == expected


def test_an_api_on_ipv4_cannot_serve_a_fleet_on_ipv6():
    with pytest.raises(BadCommand, match="give --host"):
        address("", "[::1]:7410")


def test_the_nodes_of_one_engine_get_one_id_and_only_data_parallel_ones_need_an_address():
    def id_of(flags):
        return Connector(serve(flags), "decode").engine_id

    spanning, ranks = "--nnodes 2 --master-addr 10.0.0.1", "-dp 4 -dpa=10.0.0.1 -dpp 1"
    assert (
        id_of(spanning) == id_of(f"{spanning} --headless") != id_of(f"{spanning} --master-port 1")
    )
    assert id_of(ranks) == id_of(f"--headless {ranks}") != id_of(f"{ranks} -dpp 2")
    assert id_of(f"{spanning} --headless {FLAG}.engine_id=E") == "E"


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("numactl -N 0 /opt/bin/vllm serve M", "/opt/bin/vllm"),
        ("/opt/bin/python3.12 -u -m vllm.entrypoints.openai.api_server", "/opt/bin/python3.12"),
        ("python vllm/entrypoints/openai/api_server.py --model serve", "python"),
        ("python -m vllm.entrypoints.cli.main serve M", "python"),
        *((other, "") for other in ("vllm chat", "sh -c 'vllm serve M'", "ray serve", "serve")),
        ("python -m dynamo.vllm", ""),
    ],
)
def test_the_server_s_program_is_found(line, program):
    command = read(shlex.split(f"{line} --port 81"))
    assert (command.program, command.flags) == (program, {"port": "81"})


def beside(*stores, ours=OURS):
    whole = {"kv_connector": "MultiConnector", "kv_load_failure_policy": "recompute"}
    return whole | {"kv_role": "kv_consumer", EXTRA: {"connectors": [ours, *stores]}}


@pytest.mark.parametrize(
    "kind", ["LMCache", "SimpleCPUOffload", "MooncakeStore", "SharedStorage", "FlexKV", "HF3FSKV"]
)
def test_a_connector_that_stores_kv_stays_beside_kvlink(kind):
    store = {"kv_connector": f"{kind}Connector", "kv_role": "kv_both", EXTRA: {"size": 1}}
    flags = f"{given(**store, engine_id='E')} {FLAG}.{EXTRA}.kvlink_pool east"
    assert transfer(flags) == beside(store, ours=OURS | {EXTRA: {"kvlink_pool": "east"}})
    assert Connector(serve(flags), "decode").engine_id == "E"


def test_the_flags_for_offloading_become_the_connector_that_vllm_would_make():
    native = OTHER | {EXTRA: {"cpu_bytes_to_use": 1 << 29}}
    for flags in "", given(kv_connector="NixlConnector"), multi():
        assert transfer(f"--kv-offloading-size 0.5 {flags}") == beside(native)
    lmcache = OTHER | {"kv_connector": "LMCacheMPConnector", EXTRA: {}}
    assert transfer("--kv-offloading-size=1 --kv-offloading-backend lmcache") == beside(lmcache)
    Connector(command := serve("--kv-offloading-size 1"), "decode")
    assert command.words[-2:] == ["--kv-offloading-size", "None"]


def test_in_dynamo_s_connector_kvlink_takes_the_place_of_nixl():
    stock = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    found = transfer(given(kv_connector="PdConnector", **{EXTRA: {"connectors": [OTHER, stock]}}))
    assert (found["kv_connector"], found[EXTRA]) == ("PdConnector", {"connectors": [OTHER, OURS]})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{FLAG} {{kv_role:kv_both}}", "is not JSON"),
        (f"{FLAG} []", "must be a JSON object"),
        (f"{FLAG} --port 1", f"{FLAG} has no value"),
        ("--port", "--port has no value"),
        ("--port $PORT", "'.PORT' is not a port"),
        ("--port 0", "is not a port"),
        ("--host http://a", "is not a host name"),
        ("-dpm -dp 4", "needs a number for --data-parallel-size-local"),
        ("--uds /s", "no router can dial"),
        ("--config /no/such.yaml", "cannot read --config /no/such.yaml"),
        ("--kv-offloading-size 4G", "is not a number of GiB"),
        (f"{FLAG}.kv_role kv_producer", "contradicts --role decode"),
        (f"{FLAG}.kv_connector MooncakeConnector", "'MooncakeConnector'.*MultiConnector"),
        (f"{FLAG}.kv_connector_module_path mine", "is 'mine'"),
        (f"{FLAG}.{EXTRA} 1", f"{EXTRA} must be"),
        (f"{FLAG}.a 1 {FLAG}.a.b 2", "a is not an object"),
        (multi("x"), "a list of objects"),
        (multi(OURS, OURS), "several NIXL connectors"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    with pytest.raises(BadCommand, match=cause):
        _ = transfer(flags), address(flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a: [", "cannot read"), ("- a", "cannot read"), (f"{FLAG[2:]}.a: 1", "nest it under")],
)
def test_a_bad_config_file_is_named(tmp_path, text, cause):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(BadCommand, match=cause):
        serve(f"--config {path}")


def test_several_api_keys_read_alike_from_flags_and_from_a_file(tmp_path):
    (config := tmp_path / "serve.yaml").write_text("api-key: [old, new]")
    assert serve(f"--config {config}").flags == serve("--api-key old new").flags != {}
