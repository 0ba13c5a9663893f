"""A real Prometheus with the shipped config and rules, at a test's pace."""

import json
from urllib.parse import urlencode

import yaml

from rig.processes import ROOT, clean_environment, free_port, http
from rig.programs import need
from rig.waiting import wait_for

FOLDER = ROOT / "deploy/prometheus"


class Prometheus:
    """It finds its targets through `node`, or scrapes those `listed`.

    Alerts fire after two seconds, unless it is `patient`. Their conditions are as shipped.
    """

    def __init__(self, fleet, node=None, listed=(), patient=False):
        need("prometheus")
        rules = yaml.safe_load((FOLDER / "alerts.yml").read_text())
        for rule in () if patient else rules["groups"][0]["rules"]:
            rule["for"] = "2s"
        config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
        (job,) = config["scrape_configs"]
        url = node and f"http://{node.metrics_address}/targets"
        job["http_sd_configs"] = [{"url": url, "refresh_interval": "1s"}] if node else []
        job["static_configs"] = [{"targets": [each.metrics_address for each in listed]}]
        (fleet.folder / "alerts.yml").write_text(yaml.safe_dump(rules))
        (fleet.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{free_port()}"
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command += [f"--web.listen-address={self._address}"]
        server = fleet.run("prometheus", command, clean_environment())
        wait_for(lambda: server.check_running() or "Server is ready" in server.log)

    def api(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}"
        return json.load(http.open(url))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.api("query", query=query)["result"]]

    def firing(self, node):
        """The names of the node's alerts, and of those of the whole fleet."""
        return {
            alert["labels"]["alertname"]
            for alert in self.api("alerts")["alerts"]
            if alert["state"] == "firing"
            and alert["labels"].get("instance", node.metrics_address) == node.metrics_address
        }
