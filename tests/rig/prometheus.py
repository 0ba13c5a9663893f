"""A real Prometheus with the shipped config and rules, at a test's pace."""

import json
import re
from urllib.parse import urlencode

import yaml

from rig.processes import ROOT, clean_environment, free_port, http
from rig.programs import need
from rig.waiting import wait_for

FOLDER = ROOT / "deploy/prometheus"


def shipped_queries():
    for name in "alerts.yml", "scaling.yml":
        (group,) = yaml.safe_load((FOLDER / name).read_text())["groups"]
        yield from (rule["expr"] for rule in group["rules"])
    for panel in json.loads((ROOT / "deploy/grafana/kvlink.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "1m")
            yield query.replace("$instance", ".*").replace("$model", ".*")


def selectors(query):
    """Every name that is no function and no operator, with its label matchers."""
    bare = re.sub(r"\b(by|on|ignoring|without|group_left) \([^)]*\)|\[\w+\]", " ", query)
    found = re.findall(r"(?<![\w.])([A-Za-z_][\w:]*\b(?:\{[^}]*\})?)(\s*\()?", bare)
    operators = "and", "or", "unless", "bool"
    return [name for name, call in found if not call and name not in operators]


class PrometheusApi:
    def __init__(self, address):
        self._address = address

    def api(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"
        return json.load(http.open(url))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.api("query", query=query)["result"]]

    def by(self, label, query):
        found = self.api("query", query=query)["result"]
        return {series["metric"][label]: float(series["value"][1]) for series in found}

    def all_firing(self):
        alerts = self.api("alerts")["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}

    def firing(self, node):
        """The names of the node's alerts, and of those of the whole fleet."""
        return {
            alert["labels"]["alertname"]
            for alert in self.api("alerts")["alerts"]
            if alert["state"] == "firing"
            and alert["labels"].get("instance", node.metrics_address) == node.metrics_address
        }


class Prometheus(PrometheusApi):
    """It finds its targets through `nodes`, or scrapes those `listed`.

    Alerts fire after two seconds, unless it is `patient`, and the rules for scaling look back three
    seconds. Their conditions are as shipped.
    """

    def __init__(self, fleet, *nodes, listed=(), patient=False):
        need("prometheus")
        rules = yaml.safe_load((FOLDER / "alerts.yml").read_text())
        for rule in () if patient else rules["groups"][0]["rules"]:
            rule["for"] = "2s"
        config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
        (job,) = config["scrape_configs"] = config["scrape_configs"][:1]
        urls = [f"http://{node.metrics_address}/targets" for node in nodes]
        job["http_sd_configs"] = [{"url": url, "refresh_interval": "1s"} for url in urls]
        job["static_configs"] = [{"targets": [each.metrics_address for each in listed]}]
        scaling = (FOLDER / "scaling.yml").read_text().replace("[1m]", "[3s]")
        (fleet.folder / "scaling.yml").write_text(scaling)
        (fleet.folder / "alerts.yml").write_text(yaml.safe_dump(rules))
        (fleet.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        super().__init__(f"127.0.0.1:{free_port()}")
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command += [f"--web.listen-address={self._address}"]
        server = fleet.run("prometheus", command, clean_environment())
        wait_for(lambda: server.check_running() or "Server is ready" in server.log)
