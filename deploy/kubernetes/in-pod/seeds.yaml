# Its name resolves to the sidecars on port 7410, through which each finds the rest.
apiVersion: v1
kind: Service
metadata:
  name: kvlink-seeds
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {kvlink/seed: "true"}
  ports:
    - {name: peers, port: 7410}
