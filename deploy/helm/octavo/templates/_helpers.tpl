{{/* Always holds "octavo", since it becomes the Prometheus job that the alert rules match. */}}
{{- define "octavo.name" -}}
{{- if contains "octavo" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-octavo{{ end -}}
{{- end }}

{{- define "octavo.labels" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The controller makes a Service of the LeaderWorkerSet's name, so that cannot be ours. */}}
{{- define "octavo.setName" -}}
{{ include "octavo.name" . }}-nodes
{{- end }}
