{{- if hasPrefix "system-" .Values.priorityClassName }}
# Some clusters admit pods of a system class only into a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "kvlink.name" . }}
  labels:
    {{- include "kvlink.labels" . | nindent 4 }}
spec:
  hard: {pods: "1G"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
