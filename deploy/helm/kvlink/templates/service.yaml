# Its name resolves to every sidecar, and so is the one seed that they need.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvlink.name" . }}-seeds
  labels:
    {{- include "kvlink.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvlink.selector" . | nindent 4 }}
  ports:
    - name: peers
      port: {{ .Values.ports.peers }}
