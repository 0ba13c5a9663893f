# Turns the container that waits for the node's sidecar into the pod's own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: each-deployment
spec:
  template:
    metadata:
      labels: {kvlink/seed: "true"}
    spec:
      securityContext:
        fsGroup: 7410
        seLinuxOptions: null
      initContainers:
        - name: kvlink
          restartPolicy: Always  # So it starts before the other containers, and stops after them.
          command: [kvlink-sidecar]
          args:
            - --node-name=$(POD_NAME)
            - "--listen=[$(POD_IP)]:$(PEER_PORT)"
            - "--metrics-listen=[::]:$(METRICS_PORT)"
            - --join=kvlink-seeds:7410
            - --tls-dir=/etc/kvlink/tls
          env:
            - {name: PEER_PORT, value: "7410"}
            - {name: METRICS_PORT, value: "7411"}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: peers, containerPort: 7410}
            - {name: metrics, containerPort: 7411}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 3
          volumeMounts:
            - {name: tls, mountPath: /etc/kvlink/tls, readOnly: true}
      volumes:
        - {name: kvlink, hostPath: null, emptyDir: {}}
        - name: tls
          secret: {secretName: kvlink-tls, defaultMode: 288}  # 0440
