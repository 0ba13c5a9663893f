apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: router}
  ports:
    - {name: api, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      containers:
        - name: router
          image: kvlink-router
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --kv-connector=nixl
            # On loopback, since whoever reaches this port can draw the router's requests.
            - --vllm-discovery-address=127.0.0.1:30001
          ports:
            - {name: api, containerPort: 8000}
          readinessProbe:
            tcpSocket: {port: api}
            initialDelaySeconds: 5  # For the feed to tell it of the engines.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: feed
          image: kvlink
          command: [kvlink, feed, vllm-router, "127.0.0.1:30001"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvlink, mountPath: /run/kvlink}
