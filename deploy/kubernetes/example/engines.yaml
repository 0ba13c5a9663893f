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
      terminationGracePeriodSeconds: 330  # Longer than the drain.
      # Where RDMA needs the node's network, add `hostNetwork: true`. One prefiller and one decoder
      # then fit on a node. A second needs a Deployment with other ports.
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: vllm
          image: vllm-kvlink
          # On SIGTERM it drains the engine, for up to 5 minutes.
          command: [kvlink, run, --role=$(ROLE), --, vllm, serve, $(MODEL)]
          args:
            - --port=$(API_PORT)
            # The probe must name this engine, or it would judge every engine of the node.
            - --kv-transfer-config.engine_id=$(POD_NAME)
            # Under hostNetwork, the node has other addresses too.
            - --kv-transfer-config.kv_connector_extra_config.kvlink_http_address=[$(POD_IP)]:$(API_PORT)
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
            terminationGracePeriodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: api}
            timeoutSeconds: 10
            terminationGracePeriodSeconds: 5  # An engine that hangs will not drain.
          # It holds up a rollout whose new pods cannot link, and passes while the sidecar is away.
          readinessProbe:
            exec: {command: [sh, -c, 'kvlink ready "$POD_NAME"']}
            timeoutSeconds: 10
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
