# A prefiller with its own sidecar, for clusters that ban host paths. Each pod is then a "node".
# For a decoder, copy the Deployment and set kv_role to kv_consumer. Needs Kubernetes 1.30+.
apiVersion: v1
kind: Service
metadata:
  name: kvlink-seeds
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {kvlink: member}
  ports:
    - {name: peers, port: 7410}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefiller
spec:
  replicas: 2
  selector:
    matchLabels: {app: prefiller}
  template:
    metadata:
      labels: {app: prefiller, kvlink: member}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        fsGroup: 7410  # Puts both containers in the socket's group.
      initContainers:
        # With this restart policy it starts before vLLM, and stops after it.
        - name: kvlink
          image: kvlink:0.1.0
          restartPolicy: Always
          command: [kvlink-sidecar]
          args:
            - --node-name=$(POD_NAME)
            - "--listen=[$(POD_IP)]:7410"
            - "--metrics-listen=[$(POD_IP)]:7411"
            - --join=kvlink-seeds:7410
            - --tls-dir=/etc/kvlink/tls
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 7411}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 3
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvlink}
            - {name: tls, mountPath: /etc/kvlink/tls, readOnly: true}
      containers:
        - name: vllm
          image: vllm-with-kvlink  # vLLM's image, after `pip install` of this project.
          command: [vllm, serve, MODEL]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "NixlConnector", "kv_connector_module_path": "kvlink_connector",
              "kv_role": "kv_producer", "kv_load_failure_policy": "recompute"}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          lifecycle:
            preStop:
              # The sleep is for the router to drop the pod, and for its prefills to end.
              exec: {command: [sh, -c, "sleep 15; kvlink drain --timeout 60s"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: socket, mountPath: /run/kvlink}
      volumes:
        - name: socket
          emptyDir: {}
        - name: tls
          secret: {secretName: kvlink-tls, defaultMode: 288}  # 0440
