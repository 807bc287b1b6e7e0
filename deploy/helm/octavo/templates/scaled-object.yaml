{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "octavo.name" . }}
  labels: {{- include "octavo.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    {{- if gt (int .Values.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "octavo.setName" . }}
    {{- else }}
    name: {{ include "octavo.name" . }}
    {{- end }}
  minReplicaCount: {{ .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "keda.prometheusUrl is needed with keda.enabled" .Values.keda.prometheusUrl | quote }}
        query: sum(vllm:num_requests_waiting{namespace="{{ .Release.Namespace }}",service="{{ include "octavo.name" . }}"})
        threshold: {{ quote .Values.keda.queueDepth }}
{{- end }}
