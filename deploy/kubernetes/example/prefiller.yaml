# engines.yaml and socket.yaml add the rest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefiller
  labels: {kvlink/part: engine}
spec:
  replicas: 2
  selector:
    matchLabels: {app: prefiller}
  template:
    metadata:
      labels: {app: prefiller}
    spec:
      containers:
        - name: vllm
          env:
            - {name: ROLE, value: prefill}
            - {name: API_PORT, value: "8100"}
          ports:
            - {name: api, containerPort: 8100}
