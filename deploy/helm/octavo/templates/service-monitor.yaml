{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "octavo.name" . }}
  labels: {{ merge (include "octavo.labels" . | fromYaml) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "octavo.labels" . | nindent 6 }}
  endpoints:
    - { port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }} }
{{- end }}
