"""The manual's tables, against the code."""

import re

import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvlink_connector.settings import Keys
from kvlink_sidecar.cli.main import main
from kvlink_sidecar.daemon import config, values
from kvlink_sidecar.observe.refusals import Refusals
from rig import releases
from rig.apis import health_endpoint
from rig.certificates import Authority
from rig.pretend_vllm import PretendEngine
from rig.processes import ROOT, http
from rig.records import PRODUCER
from rig.routers import start_feed
from rig.waiting import wait_for


def page(name):
    return (ROOT / "docs" / name).read_text()


def table(name, first_heading):
    """Each row's cells, by each quoted word in its first cell."""
    (body,) = re.findall(rf"^\| {first_heading} \|.*\n\|-.*\n((?:\|.*\n)+)", page(name), re.M)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in body.splitlines()]
    return {word: row[1:] for row in rows for word in quoted(row[0])}


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_the_table_of_flags_has_each_flag_with_its_default():
    rows, defaults = table("configuration.md", "Flag"), config.Settings()
    assert set(rows) == {setting.flag for setting in config.SETTINGS.values()}
    for setting in config.SETTINGS.values():
        stated, default = rows[setting.flag][0], getattr(defaults, setting.key)
        if stated.startswith("`"):
            assert setting.parse(quoted(stated)[0]) == default
        else:
            assert not default or setting.key == "node_name"


def test_the_table_of_connector_keys_has_each_key_with_its_default(monkeypatch):
    monkeypatch.delenv("KVLINK_SOCKET", raising=False)
    rows, defaults = table("configuration.md", "Key"), Keys()
    assert set(rows) == set(Keys.__struct_encode_fields__)
    for key, (stated, _) in rows.items():
        if (default := getattr(defaults, key.removeprefix("kvlink_"))) is None:
            assert not quoted(stated)
            continue
        parse = {bool: values.boolean, float: float, str: str}[type(default)]
        assert parse(quoted(stated)[-1]) == default


def test_the_table_of_metrics_has_each_metric_with_its_labels(fleet):
    sidecar = fleet.sidecar("node", "--tls-dir", Authority(fleet.folder / "ca").issue("tls"))
    start_feed(fleet, sidecar, "llm-d", fleet.folder / "endpoints")
    with health_endpoint() as api, PretendEngine(sidecar.socket, "P", PRODUCER, api.address) as p:
        p.busy = {"held_kv_share": 0.5}

        def scraped():
            text = http.open(f"http://{sidecar.metrics_address}/metrics").read().decode()
            return "kvlink_held_kv_ratio{" in text and "kvlink_offered_engines{" in text and text

        text = wait_for(scraped)
    exported = {}
    for family in text_string_to_metric_families(text):
        if family.name.startswith("kvlink_"):
            pairs = {pair for s in family.samples for pair in s.labels.items() if pair[0] != "le"}
            exported[family.name + "_total" * (family.type == "counter")] = pairs
    rows = table("monitoring.md", "Metric")
    assert set(rows) == set(exported)
    for name, pairs in exported.items():
        stated, names = set(quoted(rows[name][0])), {label for label, _ in pairs}
        assert stated in (names, {word for pair in pairs for word in pair}), name


def test_the_other_tables_are_whole():
    assert set(table("security.md", "Cause")) == set(Refusals().counts)
    assert {usage.split()[0] for usage in table("tool.md", "Command")} == set(main.commands)
    (group,) = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    alerts = [rule["alert"] for rule in group["rules"]]
    assert re.findall(r"^## (\w+)$", page("runbook.md"), re.M) == alerts
    tests = yaml.safe_load((ROOT / "deploy/prometheus/alerts_test.yml").read_text())["tests"]
    assert [*dict.fromkeys(test["alert_rule_test"][0]["alertname"] for test in tests)] == alerts


def test_each_entry_of_the_runbook_begins_with_a_command_that_the_tool_takes():
    for entry in page("runbook.md").split("\n## ")[1:]:
        program, *words = re.match(r"\w+\n\n`([^`]+)`", entry)[1].split()
        assert program in ("kvlink", "curl", "journalctl")
        if program == "kvlink":
            main.commands[words[0]].make_context(words[0], words[1:])


def test_the_readme_and_the_container_follow_the_range_of_vllm():
    oldest, *_, newest = releases.tested()
    assert f"supports vLLM {oldest[:-2]} to {newest[:-2]}," in (ROOT / "README.md").read_text()
    assert f"vllm-openai:v{newest}\n" in (ROOT / "deploy/Containerfile.vllm").read_text()


def test_every_link_between_pages_leads_somewhere():
    for source in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / path if path else source
            assert target.exists(), (source, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (source, anchor)
