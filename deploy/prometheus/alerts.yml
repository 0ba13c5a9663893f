# Each alert has an entry in docs/runbook.md.
groups:
  - name: kvlink
    rules:
      - alert: KVLinkNothingOffered
        # One feed may offer nothing while another on its node does, which only the fault shows.
        expr: >-
          min by (instance) (kvlink_offered_engines) == 0
          or sum by (instance) (kvlink_faults{check="serving"}) > 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: A feed offers its router no replica, no prefiller or no decoder.
          runbook: docs/runbook.md#kvlinknothingoffered

      - alert: KVLinkNotMonitored
        expr: absent(up{job="kvlink"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus knows of no sidecar, so no other alert can fire.
          runbook: docs/runbook.md#kvlinknotmonitored

      - alert: KVLinkSidecarDown
        # Not if all its engines have gone too, as in a scale-down. A stopped sidecar may be no
        # target any more, so the others' word counts as well.
        expr: >-
          (up{job="kvlink"} == 0 unless on (node) max by (node) (up{job="vllm", node!=""}) == 0)
          or on () max(kvlink_faults{check="stopped"}) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The sidecar does not answer. Its node's engines make no new links.
          runbook: docs/runbook.md#kvlinksidecardown

      - alert: KVLinkSidecarAlone
        expr: kvlink_nodes{state="alive"} == 1 and ignoring (state) kvlink_nodes{state="dead"} > 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The sidecar has lost all the others.
          runbook: docs/runbook.md#kvlinksidecaralone

      - alert: KVLinkNodeCannotJoin
        expr: kvlink_faults{check=~"seeds|cluster|tls|shut_out|unreachable"} > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: This node, or one that calls on it, is shut out of the cluster.
          runbook: docs/runbook.md#kvlinknodecannotjoin

      - alert: KVLinkNodesLost
        # The second half sees a cut, of which each side takes the other to have been scaled down.
        expr: >-
          max(kvlink_faults{check="nodes"}) > 0
          or max(kvlink_nodes{state="dead"}) > 0
          and count(kvlink_nodes{state="alive"}) > min(kvlink_nodes{state="alive"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A node has died, or is cut off from some of the others.
          runbook: docs/runbook.md#kvlinknodeslost

      - alert: KVLinkEngineUseless
        expr: kvlink_faults{check=~"ranks|weights|hung|unpaired|bypassed"} > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: An engine on this node is up, but no KV can cross to or from it.
          runbook: docs/runbook.md#kvlinkengineuseless

      - alert: KVLinkEnginesCrashing
        expr: sum by (instance) (kvlink_faults{check="crashes"}) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Engines on this node keep crashing.
          runbook: docs/runbook.md#kvlinkenginescrashing

      - alert: KVLinkEnginesDiffer
        expr: sum by (instance) (kvlink_faults{check="differs"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: An engine on this node answers some requests differently from its peers.
          runbook: docs/runbook.md#kvlinkenginesdiffer

      - alert: KVLinkEngineSlow
        expr: sum by (instance) (kvlink_faults{check="slow"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: An engine on this node is far slower than its peers on the same work.
          runbook: docs/runbook.md#kvlinkengineslow

      - alert: KVLinkFeedFailing
        expr: kvlink_faults{check="feed"} > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A router is not being told of an engine.
          runbook: docs/runbook.md#kvlinkfeedfailing

      - alert: KVLinkLinksDown
        # The link to a prefiller that has vanished is no fault, if feeds route around it.
        expr: >-
          sum by (instance) (kvlink_links{state=~"stalled|failed"}) > 0
          unless sum by (instance) (kvlink_faults{check=~"stalled|nixl|fetch|load"}) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A decoder on this node cannot read from a prefiller.
          runbook: docs/runbook.md#kvlinklinksdown

      - alert: KVLinkIncompatiblePair
        # A link that would carry only prefixes is no fault.
        expr: >-
          sum by (instance) (kvlink_links{state="incompatible"}) > 0
          unless sum by (instance) (kvlink_faults{check="incompatible"}) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Two engines of one model and pool cannot pair.
          runbook: docs/runbook.md#kvlinkincompatiblepair

      - alert: KVLinkOnTcp
        expr: >-
          sum by (instance) (kvlink_faults{check="transport"}) > 0
          or sum by (instance) (kvlink_ready_links{transport="tcp", chosen="false"}) > 0
          and on () sum(kvlink_ready_links{transport!~"tcp|unknown"}) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: An engine on this node reads KV over TCP, where there is a faster way.
          runbook: docs/runbook.md#kvlinkontcp

      - alert: KVLinkSlowLink
        expr: >-
          (kvlink_link_bandwidth_bytes_per_second{link="slowest", transport!="unknown"} > 0)
          < on (transport) group_left ()
          quantile by (transport) (0.75, kvlink_link_bandwidth_bytes_per_second{link="median"} > 0) / 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A link on this node has under a fifth of the bandwidth of its like.
          runbook: docs/runbook.md#kvlinkslowlink

      - alert: KVLinkLoadsFailing
        expr: >-
          sum by (instance) (rate(kvlink_reads_total{result!="ok"}[5m]))
          / sum by (instance) (rate(kvlink_reads_total[5m])) > 0.05
          and sum by (instance) (increase(kvlink_reads_total{result!="ok"}[10m])) > 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Over 5% of this node's loads are stale, failed or refused.
          runbook: docs/runbook.md#kvlinkloadsfailing

      - alert: KVLinkPrefixesFailing
        expr: sum by (instance) (kvlink_faults{check="prefixes"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: An engine on this node computes prefixes that it should load from a peer.
          runbook: docs/runbook.md#kvlinkprefixesfailing

      - alert: KVLinkRequestsWaitForLinks
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, le) (rate(kvlink_request_handshake_wait_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of this node's reads wait more than 50 ms for a link.
          runbook: docs/runbook.md#kvlinkrequestswaitforlinks

      - alert: KVLinkLeasesExpiring
        expr: >-
          sum by (instance) (rate(kvlink_lease_releases_total{cause="expired"}[10m]))
          / sum by (instance) (rate(kvlink_lease_releases_total[10m])) > 0.02
          and sum by (instance) (increase(kvlink_lease_releases_total{cause="expired"}[10m])) > 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 2% of this node's leases expire unread.
          runbook: docs/runbook.md#kvlinkleasesexpiring

      - alert: KVLinkRefusals
        expr: >-
          sum by (instance, cause) (rate(kvlink_refusals_total{cause!="reused_address"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The sidecar keeps refusing a peer or an engine, or being refused.
          runbook: docs/runbook.md#kvlinkrefusals

      - alert: KVLinkCertificateExpiring
        expr: kvlink_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A certificate expires within a week.
          runbook: docs/runbook.md#kvlinkcertificateexpiring
