"""What the installer's options do to a config. daemon/test_systemd.py runs the whole installer."""

import runpy
import tomllib

import pytest
import yaml

from kvlink_sidecar.errors import StartupError
from rig.certificates import Authority
from rig.processes import ROOT

SCRIPT = runpy.run_path(str(ROOT / "systemd/configure.py"))
configure, prometheus_config = SCRIPT["configure"], SCRIPT["prometheus_config"]
EDITED = """# Mine.
JOIN = [
    "10.0.0.8",  # Gone.
]
tls-dir = "/elsewhere"
max_links = 3"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "sidecar.toml").write_text(EDITED)
    return path


def urls(settings):
    job, _ = yaml.safe_load(prometheus_config(settings))["scrape_configs"]
    return [source["url"] for source in job["http_sd_configs"]]


def test_options_replace_their_own_keys_however_those_are_spelled(path):
    configure(path, "127.0.0.2", "127.0.0.2, gpu-2:7500", "")
    settings = configure(path, "127.0.0.3", "", "")
    assert tomllib.loads(path.read_text()) == {
        "tls-dir": "/elsewhere",
        "max_links": 3,
        "join": ["127.0.0.2:7410", "gpu-2:7500"],
        "listen": "127.0.0.3:7410",
        "metrics_listen": "127.0.0.3:7411",
    }
    assert path.read_text().startswith("# Mine.\n")
    assert urls(settings) == [
        f"http://{h}:7411/targets" for h in ("127.0.0.3", "127.0.0.2", "gpu-2")
    ]


def test_a_name_is_advertised_and_never_bound_and_a_chosen_metrics_address_stays(path):
    settings = configure(path, "gpu-1", "gpu-1", "")
    assert (str(settings.listen), str(settings.advertise)) == ("0.0.0.0:7410", "gpu-1:7410")
    assert urls(settings) == ["http://gpu-1:7411/targets"]
    path.write_text(f'{EDITED}\nmetrics_listen = ":9000"')
    assert str(configure(path, "127.0.0.2", "", "").metrics_listen) == "0.0.0.0:9000"


@pytest.mark.parametrize(
    ("address", "seeds", "certificates", "cause"),
    [
        ("127.0.0.2", "", "", "--address needs --certs"),
        ("192.0.2.1", "", "tls", "is not one of this machine's"),
        ("0.0.0.0", "", "tls", "for --address: expected an address that can be dialled"),
        ("", 'a"\ninsecure = true', "tls", "for --join: expected HOST:PORT"),
        ("", "192.0.2.1", "", "is beyond loopback"),
        ("127.0.0.2", "", "ca", "ca/tls.crt"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(path, address, seeds, certificates, cause):
    path.write_text("max_links = 3\n")
    (given := path.parent / "given").mkdir()
    folders = {"tls": Authority(given / "ca").issue("tls"), "ca": given / "ca", "": ""}
    with pytest.raises(StartupError, match=cause):
        configure(path, address, seeds, str(folders[certificates]))
    assert (path.read_text(), {*path.parent.iterdir()}) == ("max_links = 3\n", {path, given})
