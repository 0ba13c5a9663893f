# engines.yaml and socket.yaml add the rest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decoder
  labels: {kvlink/part: engine}
spec:
  replicas: 1
  selector:
    matchLabels: {app: decoder}
  template:
    metadata:
      labels: {app: decoder}
    spec:
      containers:
        - name: vllm
          env:
            - {name: ROLE, value: decode}
            - {name: API_PORT, value: "8200"}
          ports:
            - {name: api, containerPort: 8200}
