{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "octavo.name" . }}
  labels: {{- include "octavo.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ include "octavo.name" . }}
  minReplicaCount: {{ .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "keda.prometheusUrl is needed with keda.enabled" .Values.keda.prometheusUrl | quote }}
        query: sum(vllm:num_requests_waiting{namespace="{{ .Release.Namespace }}",service="{{ include "octavo.name" . }}"})
        threshold: {{ quote .Values.keda.queueDepth }}
{{- end }}
