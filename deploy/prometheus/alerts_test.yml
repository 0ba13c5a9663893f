# Run with `promtool test rules alerts_test.yml`. Instances named a must fire, and b must not.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: 'kvlink_offered_engines{job="kvlink", instance="a", role="prefill"}'
        values: 1 0x20
      - series: 'kvlink_offered_engines{job="kvlink", instance="a", role="decode"}'
        values: 2x20
      - series: 'kvlink_offered_engines{job="kvlink", instance="a2", role="prefill"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="a2", check="serving"}'
        values: 1x20
      - series: 'kvlink_offered_engines{job="kvlink", instance="b", role="prefill"}'
        values: 0 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="serving"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkNothingOffered
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A feed offers its router no replica, no prefiller or no decoder.
              runbook: docs/runbook.md#kvlinknothingoffered
          - exp_labels: {instance: a2, severity: critical}
            exp_annotations:
              summary: A feed offers its router no replica, no prefiller or no decoder.
              runbook: docs/runbook.md#kvlinknothingoffered

  - interval: 1m
    input_series:
      - series: 'up{job="other", instance="b"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkNotMonitored
        exp_alerts:
          - exp_labels: {job: kvlink, severity: critical}
            exp_annotations:
              summary: Prometheus knows of no sidecar, so no other alert can fire.
              runbook: docs/runbook.md#kvlinknotmonitored

  - interval: 1m
    input_series:
      - series: 'up{job="kvlink", instance="a"}'
        values: 1 0x20
      - series: 'up{job="kvlink", instance="b"}'
        values: 1 0 1x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkSidecarDown
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, job: kvlink}
            exp_annotations:
              summary: The sidecar does not answer. Its node's engines make no new links.
              runbook: docs/runbook.md#kvlinksidecardown

  # One of a's engines serves on. All of b has vanished.
  - interval: 1m
    input_series:
      - series: 'up{job="kvlink", instance="a", node="a"}'
        values: 0x20
      - series: 'up{job="vllm", instance="a:1", node="a"}'
        values: 1x20
      - series: 'up{job="vllm", instance="a:2", node="a"}'
        values: 0x20
      - series: 'up{job="kvlink", instance="b", node="b"}'
        values: 0x20
      - series: 'up{job="vllm", instance="b:1", node="b"}'
        values: 0x20
      - series: 'kvlink_faults{job="kvlink", instance="b2", check="stopped"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkSidecarDown
        exp_alerts:
          - exp_labels: {instance: a, node: a, job: kvlink, severity: warning}
            exp_annotations:
              summary: The sidecar does not answer. Its node's engines make no new links.
              runbook: docs/runbook.md#kvlinksidecardown

  # The stopped sidecar is no target any more.
  - interval: 1m
    input_series:
      - series: 'up{job="kvlink", instance="b"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="stopped"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkSidecarDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The sidecar does not answer. Its node's engines make no new links.
              runbook: docs/runbook.md#kvlinksidecardown

  - interval: 1m
    input_series:
      - series: 'kvlink_nodes{job="kvlink", instance="a", state="alive"}'
        values: 1x20
      - series: 'kvlink_nodes{job="kvlink", instance="a", state="dead"}'
        values: 5x20
      - series: 'kvlink_nodes{job="kvlink", instance="b", state="alive"}'
        values: 1x20
      - series: 'kvlink_nodes{job="kvlink", instance="b", state="dead"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkSidecarAlone
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, job: kvlink, state: alive}
            exp_annotations:
              summary: The sidecar has lost all the others.
              runbook: docs/runbook.md#kvlinksidecaralone

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="shut_out"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="shut_out"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkNodeCannotJoin
        exp_alerts:
          - exp_labels: {instance: a, job: kvlink, check: shut_out, severity: critical}
            exp_annotations:
              summary: This node, or one that calls on it, is shut out of the cluster.
              runbook: docs/runbook.md#kvlinknodecannotjoin

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="nodes"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="nodes"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkNodesLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A node has died, or is cut off from some of the others.
              runbook: docs/runbook.md#kvlinknodeslost

  # A pod has vanished, and the two nodes that are left see each other.
  - interval: 1m
    input_series:
      - series: 'kvlink_nodes{job="kvlink", instance="b", state="alive"}'
        values: 2x20
      - series: 'kvlink_nodes{job="kvlink", instance="b", state="dead"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="nodes"}'
        values: 0x20
      - series: 'kvlink_nodes{job="kvlink", instance="b2", state="alive"}'
        values: 2x20
      - series: 'kvlink_nodes{job="kvlink", instance="b2", state="dead"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b2", check="nodes"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkNodesLost
        exp_alerts: []

  # Prometheus scrapes both sides of a cut.
  - interval: 1m
    input_series:
      - series: 'kvlink_nodes{job="kvlink", instance="a", state="alive"}'
        values: 1x20
      - series: 'kvlink_nodes{job="kvlink", instance="a", state="dead"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="a", check="nodes"}'
        values: 0x20
      - series: 'kvlink_nodes{job="kvlink", instance="a2", state="alive"}'
        values: 1x20
      - series: 'kvlink_nodes{job="kvlink", instance="a2", state="dead"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="a2", check="nodes"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkNodesLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A node has died, or is cut off from some of the others.
              runbook: docs/runbook.md#kvlinknodeslost

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="unpaired"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="unpaired"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkEngineUseless
        exp_alerts:
          - exp_labels: {instance: a, job: kvlink, check: unpaired, severity: critical}
            exp_annotations:
              summary: An engine on this node is up, but no KV can cross to or from it.
              runbook: docs/runbook.md#kvlinkengineuseless

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="crashes"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="crashes"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkEnginesCrashing
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Engines on this node keep crashing.
              runbook: docs/runbook.md#kvlinkenginescrashing

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="differs"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="differs"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkEnginesDiffer
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: An engine on this node answers some requests differently from its peers.
              runbook: docs/runbook.md#kvlinkenginesdiffer

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="slow"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="slow"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkEngineSlow
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: An engine on this node is far slower than its peers on the same work.
              runbook: docs/runbook.md#kvlinkengineslow

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="feed"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="feed"}'
        values: 1 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkFeedFailing
        exp_alerts:
          - exp_labels: {instance: a, job: kvlink, check: feed, severity: critical}
            exp_annotations:
              summary: A router is not being told of an engine.
              runbook: docs/runbook.md#kvlinkfeedfailing

  - interval: 1m
    input_series:
      - series: 'kvlink_links{job="kvlink", instance="a", state="stalled"}'
        values: 1x20
      - series: 'kvlink_links{job="kvlink", instance="b", state="stalled"}'
        values: 1 0x20
      - series: 'kvlink_links{job="kvlink", instance="b", state="ready"}'
        values: 4x20
      - series: 'kvlink_faults{job="kvlink", instance="a", check="stalled"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="a", check="nixl"}'
        values: 0x20
      - series: 'kvlink_links{job="kvlink", instance="b2", state="stalled"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b2", check="stalled"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkLinksDown
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A decoder on this node cannot read from a prefiller.
              runbook: docs/runbook.md#kvlinklinksdown

  - interval: 1m
    input_series:
      - series: 'kvlink_links{job="kvlink", instance="a", state="incompatible"}'
        values: 1x20
      - series: 'kvlink_links{job="kvlink", instance="b", state="incompatible"}'
        values: 1x5 0x20
      - series: 'kvlink_links{job="kvlink", instance="b2", state="incompatible"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b2", check="incompatible"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkIncompatiblePair
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Two engines of one model and pool cannot pair.
              runbook: docs/runbook.md#kvlinkincompatiblepair

  - interval: 1m
    input_series:
      - series: 'kvlink_ready_links{job="kvlink", instance="a", transport="tcp", chosen="false"}'
        values: 1x20
      - series: 'kvlink_ready_links{job="kvlink", instance="b", transport="tcp", chosen="true"}'
        values: 1x20
      - series: 'kvlink_ready_links{job="kvlink", instance="b", transport="rdma", chosen="true"}'
        values: 3x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkOnTcp
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: An engine on this node reads KV over TCP, where there is a faster way.
              runbook: docs/runbook.md#kvlinkontcp

  - interval: 1m
    input_series:
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="a", transport="rdma", link="slowest"}'
        values: 10x20
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="a", transport="rdma", link="median"}'
        values: 10x20
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="b", transport="rdma", link="slowest"}'
        values: 40x20
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="b", transport="rdma", link="median"}'
        values: 100x20
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="b", transport="tcp", link="slowest"}'
        values: 1x20
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="b", transport="tcp", link="median"}'
        values: 1x20
      - series: 'kvlink_link_bandwidth_bytes_per_second{job="kvlink", instance="b", transport="shm", link="slowest"}'
        values: 0x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkSlowLink
        exp_alerts:
          - exp_labels: {instance: a, job: kvlink, transport: rdma, link: slowest, severity: warning}
            exp_annotations:
              summary: A link on this node has under a fifth of the bandwidth of its like.
              runbook: docs/runbook.md#kvlinkslowlink

  - interval: 1m
    input_series:
      - series: 'kvlink_reads_total{job="kvlink", instance="a", result="ok"}'
        values: 0+90x20
      - series: 'kvlink_reads_total{job="kvlink", instance="a", result="stale"}'
        values: 0+10x20
      - series: 'kvlink_reads_total{job="kvlink", instance="b", result="ok"}'
        values: 0+99x20
      - series: 'kvlink_reads_total{job="kvlink", instance="b", result="stale"}'
        values: 0+1x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkLoadsFailing
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: Over 5% of this node's loads are stale, failed or refused.
              runbook: docs/runbook.md#kvlinkloadsfailing

  - interval: 1m
    input_series:
      - series: 'kvlink_faults{job="kvlink", instance="a", check="prefixes"}'
        values: 1x20
      - series: 'kvlink_faults{job="kvlink", instance="b", check="prefixes"}'
        values: 0x16 1x4
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkPrefixesFailing
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: An engine on this node computes prefixes that it should load from a peer.
              runbook: docs/runbook.md#kvlinkprefixesfailing

  - interval: 1m
    input_series:
      - series: 'kvlink_request_handshake_wait_seconds_bucket{job="kvlink", instance="a", le="0.05"}'
        values: 0+90x20
      - series: 'kvlink_request_handshake_wait_seconds_bucket{job="kvlink", instance="a", le="0.5"}'
        values: 0+100x20
      - series: 'kvlink_request_handshake_wait_seconds_bucket{job="kvlink", instance="a", le="+Inf"}'
        values: 0+100x20
      - series: 'kvlink_request_handshake_wait_seconds_bucket{job="kvlink", instance="b", le="0.05"}'
        values: 0+100x20
      - series: 'kvlink_request_handshake_wait_seconds_bucket{job="kvlink", instance="b", le="0.5"}'
        values: 0+100x20
      - series: 'kvlink_request_handshake_wait_seconds_bucket{job="kvlink", instance="b", le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkRequestsWaitForLinks
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Over 1% of this node's reads wait more than 50 ms for a link.
              runbook: docs/runbook.md#kvlinkrequestswaitforlinks

  - interval: 1m
    input_series:
      - series: 'kvlink_lease_releases_total{job="kvlink", instance="a", cause="read"}'
        values: 0+90x20
      - series: 'kvlink_lease_releases_total{job="kvlink", instance="a", cause="expired"}'
        values: 0+10x20
      - series: 'kvlink_lease_releases_total{job="kvlink", instance="b", cause="read"}'
        values: 0+99x20
      - series: 'kvlink_lease_releases_total{job="kvlink", instance="b", cause="expired"}'
        values: 0+1x20
      - series: 'kvlink_lease_releases_total{job="kvlink", instance="b2", cause="expired"}'
        values: 0+0.1x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkLeasesExpiring
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Over 2% of this node's leases expire unread.
              runbook: docs/runbook.md#kvlinkleasesexpiring

  - interval: 1m
    input_series:
      - series: 'kvlink_refusals_total{job="kvlink", instance="a", cause="tls"}'
        values: 0+6x20
      - series: 'kvlink_refusals_total{job="kvlink", instance="b", cause="tls"}'
        values: 0 3x20
      - series: 'kvlink_refusals_total{job="kvlink", instance="b", cause="reused_address"}'
        values: 0+6x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkRefusals
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, cause: tls}
            exp_annotations:
              summary: The sidecar keeps refusing a peer or an engine, or being refused.
              runbook: docs/runbook.md#kvlinkrefusals

  - interval: 1m
    input_series:
      - series: 'kvlink_certificate_expiry_timestamp_seconds{job="kvlink", instance="a", certificate="node"}'
        values: 500000x20
      - series: 'kvlink_certificate_expiry_timestamp_seconds{job="kvlink", instance="b", certificate="node"}'
        values: 700000x20
    alert_rule_test:
      - eval_time: 19m
        alertname: KVLinkCertificateExpiring
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, job: kvlink, certificate: node}
            exp_annotations:
              summary: A certificate expires within a week.
              runbook: docs/runbook.md#kvlinkcertificateexpiring
