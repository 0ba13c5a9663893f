# The example with two plain replicas, which share their cached prefixes, and no P/D.
resources: [../example]
patches:
  - patch: '{$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: decoder}}'
  - target: {kind: Deployment, name: router}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/0, value: --pd-disaggregation}
      - {op: remove, path: /spec/template/spec/containers/0/args/0}
  - target: {kind: Deployment, name: prefiller}
    path: replica.yaml
    options: {allowNameChange: true}
