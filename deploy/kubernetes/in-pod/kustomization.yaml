# The example with a sidecar in each pod, for clusters that ban host paths. It needs no chart, but
# the secret kvlink-tls, and Kubernetes 1.30 or later.
resources: [../example, seeds.yaml]
patches:
  - {path: sidecar.yaml, target: {kind: Deployment}}
  - path: decoder-ports.yaml
