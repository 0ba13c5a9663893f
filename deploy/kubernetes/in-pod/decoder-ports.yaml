# With ports of its own, a decoder can share a node with a prefiller under hostNetwork.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decoder
spec:
  template:
    metadata:
      labels: {kvlink/seed: "false"}
    spec:
      initContainers:
        - name: kvlink
          env:
            - {name: PEER_PORT, value: "7420"}
            - {name: METRICS_PORT, value: "7421"}
          ports:
            - {$patch: replace}
            - {name: peers, containerPort: 7420}
            - {name: metrics, containerPort: 7421}
