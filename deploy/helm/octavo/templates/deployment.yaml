{{- if eq (int .Values.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "octavo.name" . }}
  labels: {{- include "octavo.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy: {{ toJson .Values.strategy }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "octavo.labels" . | nindent 6 }}
  template: {{- include "octavo.pod" (dict "root" .) | nindent 4 }}
{{- end }}
