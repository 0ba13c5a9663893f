{{- if eq (empty .Values.tls.secretName) (not .Values.tls.insecure) }}
{{- fail "set tls.secretName, or else leave it empty and set tls.insecure" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvlink.name" . }}
  labels:
    {{- include "kvlink.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvlink.selector" . | nindent 6 }}
  minReadySeconds: 5
  updateStrategy:
    # Two sidecars cannot share a node's socket.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "kvlink.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: {{ int .Values.user }}
        runAsGroup: {{ int .Values.group }}
        fsGroup: {{ int .Values.group }}
        seccompProfile: {type: RuntimeDefault}
        seLinuxOptions: {{ toJson .Values.seLinuxOptions }}
      initContainers:
        # The kubelet creates a host path as root's, and fsGroup does not apply to it.
        - name: own-the-socket-directory
          {{- include "kvlink.image" . | nindent 10 }}
          command: [chown, "{{ int .Values.user }}:{{ int .Values.group }}", /run/kvlink]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvlink}
      containers:
        - name: sidecar
          {{- include "kvlink.image" . | nindent 10 }}
          command: [kvlink-sidecar]
          args:
            - --node-name=$(NODE_NAME)
            - {{ printf "--cluster=%s" (toString .Values.cluster) | quote }}
            # Brackets suit IPv4 and IPv6 alike.
            - "--listen=[$(POD_IP)]:{{ .Values.ports.peers }}"
            # Every address, since `kubectl port-forward` dials loopback.
            - "--metrics-listen=[::]:{{ .Values.ports.metrics }}"
            - --join={{ include "kvlink.name" . }}-seeds.{{ .Release.Namespace }}.svc:{{ .Values.ports.peers }}
            - --log-format={{ .Values.logFormat }}
            - {{ if .Values.tls.secretName }}--tls-dir=/etc/kvlink/tls{{ else }}--insecure{{ end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: peers, containerPort: {{ .Values.ports.peers }}}
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/kvlink}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/kvlink/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.socketDirectory }}, type: DirectoryOrCreate}
        {{- if .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote .Values.tls.secretName }}, defaultMode: 288}  # 0440
        {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
