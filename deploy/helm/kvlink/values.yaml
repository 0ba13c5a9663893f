image:
  # Build it from deploy/Containerfile, and push it to your registry.
  repository: kvlink
  tag: ""  # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

cluster: default
logFormat: json
# More flags for kvlink-sidecar, such as --max-links=128.
extraArgs: []

tls:
  # A secret with ca.crt, tls.crt and tls.key. Empty runs in plaintext, and needs `insecure`.
  secretName: kvlink-tls
  insecure: false

# Where on each node the socket lies. vLLM's pods mount it at /run/kvlink.
socketDirectory: /run/kvlink
# The sidecar's user and group. vLLM's pods list the group in supplementalGroups.
user: 7410
group: 7410
# SELinux denies host paths to a container of any lesser type. Other nodes ignore this.
seLinuxOptions: {type: spc_t}

ports:
  peers: 7410
  metrics: 7411

podMonitor:
  enabled: false
  labels: {}
  interval: 15s

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
# No engine can start on a node without a sidecar. So it runs on all, and is never evicted.
priorityClassName: system-node-critical
nodeSelector: {}
tolerations:
  - {operator: Exists}
