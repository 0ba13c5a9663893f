# A sample. Each sidecar needs a metrics_listen that Prometheus can reach, such as ":7411".
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rules and the dashboard know a sidecar that is down by this job's name.
  - job_name: kvlink
    # Any one sidecar lists all sidecars, and as the job `vllm` the engines with an HTTP address.
    http_sd_configs:
      - url: http://gpu-1:7411/targets
