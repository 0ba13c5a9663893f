{{- define "kvlink.name" -}}
{{ ternary .Release.Name (printf "%s-kvlink" .Release.Name) (contains "kvlink" .Release.Name) | trunc 57 | trimSuffix "-" }}
{{- end }}

{{- define "kvlink.selector" -}}
app.kubernetes.io/name: kvlink
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvlink.labels" -}}
{{ include "kvlink.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kvlink.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}
