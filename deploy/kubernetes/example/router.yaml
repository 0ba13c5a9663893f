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
            - --pd-disaggregation
            - --port=8000
            - --shutdown-grace-period-secs=300
            # Without a key, any client could change its engines.
            - --control-plane-api-keys=feed:feed:admin:$(KEY)
          env:
            - name: KEY
              valueFrom: {secretKeyRef: {name: kvlink-router, key: key}}
          ports:
            - {name: api, containerPort: 8000}
            - {name: router-metrics, containerPort: 29000}
          # It passes once the feed has told it of engines.
          readinessProbe:
            httpGet: {path: /readiness, port: api}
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
          command: [kvlink, feed, smg, "http://127.0.0.1:8000"]
          env:
            - name: KVLINK_ROUTER_API_KEY
              valueFrom: {secretKeyRef: {name: kvlink-router, key: key}}
          # As long as the router's, so that its last requests avoid an engine that drains.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvlink, mountPath: /run/kvlink}
