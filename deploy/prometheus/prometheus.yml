# A sample. Each sidecar needs a metrics_listen that Prometheus can reach, such as ":7411".
# systemd/install.sh writes a copy with your own nodes to /opt/kvlink/prometheus.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml
  - scaling.yml

scrape_configs:
  # The rules and the dashboard know a sidecar that is down by this job's name.
  - job_name: kvlink
    # Each sidecar lists all sidecars, and as the job `vllm` the engines with an HTTP address.
    # Name at least two, since a Prometheus that restarts has forgotten its targets.
    http_sd_configs:
      - {url: "http://gpu-1:7411/targets", refresh_interval: 15s}
      - {url: "http://gpu-2:7411/targets", refresh_interval: 15s}
    relabel_configs:
      # Every target keeps its `node`, and an engine also its `role`, `pool` and `model`.
      - action: labelmap
        regex: __meta_kvlink_(.+)
      - {source_labels: [role], regex: kv_producer, target_label: role, replacement: prefill}
      - {source_labels: [role], regex: kv_consumer, target_label: role, replacement: decode}

  # For the dashboard's errors. Both routers have this port by default.
  - job_name: router
    static_configs:
      - targets: ["127.0.0.1:29000"]
