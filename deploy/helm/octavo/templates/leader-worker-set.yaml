{{- if gt (int .Values.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "octavo.setName" . }}
  labels: {{- include "octavo.labels" . | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- with .Values.strategy.rollingUpdate }}
  rolloutStrategy: { type: RollingUpdate, rollingUpdateConfiguration: {{ toJson . }} }
  {{- end }}
  # The leader is ready only once its workers have joined.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ .Values.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "octavo.pod" (dict "root" . "role" "leader") | nindent 6 }}
    workerTemplate: {{- include "octavo.pod" (dict "root" . "role" "worker") | nindent 6 }}
---
# NCCL's own connections are not encrypted, so only the API is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "octavo.setName" . }}
  labels: {{- include "octavo.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "octavo.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: http }]
    - from:
        - podSelector:
            matchLabels: {{- include "octavo.labels" . | nindent 14 }}
{{- end }}
