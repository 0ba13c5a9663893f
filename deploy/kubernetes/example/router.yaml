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
      terminationGracePeriodSeconds: 330  # For its last answers.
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
          # It passes once the feed has told it of engines. With discovery, /readiness never does.
          readinessProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /liveness, port: api}
            initialDelaySeconds: 30
            timeoutSeconds: 10
            terminationGracePeriodSeconds: 5
          # The service goes on sending requests for a moment after the pod is told to stop.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: feed
          image: kvlink
          command: [kvlink, feed, vllm-router, "127.0.0.1:30001"]
          # As long as the router's, which forgets its engines 5 s after the feed has stopped.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvlink, mountPath: /run/kvlink}
