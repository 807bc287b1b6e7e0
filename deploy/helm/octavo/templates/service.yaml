apiVersion: v1
kind: Service
metadata:
  name: {{ include "octavo.name" . }}
  labels: {{- include "octavo.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "octavo.labels" . | nindent 4 }}
    {{- if gt (int .Values.nodes) 1 }}
    app.kubernetes.io/component: leader
    {{- end }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
