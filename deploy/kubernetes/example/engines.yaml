# What prefillers and decoders share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: each-engine
spec:
  # An old pod goes only once the router has its successor. That takes a spare GPU.
  minReadySeconds: 10
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      terminationGracePeriodSeconds: 330
      # Where RDMA needs the node's network, `hostNetwork: true` is all that there is to add.
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: vllm
          image: vllm-kvlink
          command: [vllm, serve, $(MODEL)]
          args:
            - --port=$(API_PORT)
            - --kv-transfer-config
            # The pod's name as the engine's id lets the probe and the hook name this engine.
            - >-
              {"kv_connector": "NixlConnector", "kv_connector_module_path": "kvlink_connector",
              "kv_role": "$(KV_ROLE)", "engine_id": "$(POD_NAME)",
              "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"kvlink_http_address": "[$(POD_IP)]:$(API_PORT)"}}
          envFrom:
            - configMapRef: {name: engines}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          startupProbe:
            httpGet: {path: /health, port: api}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /health, port: api}
            timeoutSeconds: 10
          # It holds up a rollout whose new pods cannot link. The router goes by its feed.
          readinessProbe:
            exec: {command: [sh, -c, 'kvlink wait "$POD_NAME" --at-least 1 --timeout 0']}
            timeoutSeconds: 10
          lifecycle:
            preStop:
              exec: {command: [sh, -c, 'kvlink drain "$POD_NAME" --timeout 5m']}
          securityContext:
            capabilities: {add: [IPC_LOCK]}  # RDMA pins the memory that it registers.
          resources:
            # With no RDMA device KV travels by TCP. Use your device plugin's name for it.
            limits: {nvidia.com/gpu: 1, rdma/ib: 1}
          volumeMounts:
            - {name: kvlink, mountPath: /run/kvlink}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
