{{/* A pod template. `role` is "leader" or "worker" in a LeaderWorkerSet, and absent in a Deployment. */}}
{{- define "octavo.pod" -}}
{{- $role := .role | default "" }}
{{- with .root }}
{{- $gpus := int .Values.gpus }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if $gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}
{{- end }}
{{- $env := .Values.env }}
{{- if $role }}
{{- $secretName := required "secretName, with the key OCTAVO_NODE_SECRET, is needed with several nodes" .Values.secretName }}
{{- $secret := dict "secretKeyRef" (dict "name" $secretName "key" "OCTAVO_NODE_SECRET") }}
{{- $address := dict "fieldRef" (dict "fieldPath" "status.podIP") }}
{{- $env = concat $env (list (dict "name" "OCTAVO_NODE_SECRET" "valueFrom" $secret) (dict "name" "POD_IP" "valueFrom" $address)) }}
{{- end }}
metadata:
  labels: {{- include "octavo.labels" . | nindent 4 }}
    {{- with $role }}
    app.kubernetes.io/component: {{ . }}
    {{- end }}
  annotations: {{ toJson .Values.podAnnotations }}
spec:
  terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.shutdownTimeoutSeconds 10 }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  tolerations: {{ toJson .Values.tolerations }}
  affinity: {{ toJson .Values.affinity }}
  securityContext:
    runAsNonRoot: true
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: octavo
      image: {{ .Values.image | quote }}
      args:
        {{- with .Values.model }}
        - {{ quote . }}
        {{- end }}
        {{- if $gpus }}
        - --device=cuda
        - --tensor-parallel-size={{ $gpus }}
        {{- else }}
        - --device=cpu
        {{- end }}
        {{- if $role }}
        - --nnodes={{ .Values.nodes }}
        - --pipeline-parallel-size={{ .Values.nodes }}
        - --distributed-timeout-seconds={{ int .Values.startupSeconds }}
        {{- end }}
        {{- if eq $role "leader" }}
        - --master-addr=$(POD_IP)
        {{- else if eq $role "worker" }}
        - --master-addr=$(LWS_LEADER_ADDRESS)
        - --node-rank=$(LWS_WORKER_INDEX)
        - --headless
        {{- end }}
        - --shutdown-timeout={{ .Values.shutdownTimeoutSeconds }}
        {{- range .Values.args }}
        - {{ quote . }}
        {{- end }}
      env: {{ toJson $env }}
      {{- with .Values.secretName }}
      envFrom:
        - secretRef: { name: {{ quote . }} }
      {{- end }}
      resources: {{ toJson $resources }}
      {{- /* A worker has nothing to probe: it exits when any node fails. */}}
      {{- if ne $role "worker" }}
      ports:
        - { name: http, containerPort: 8000 }
      startupProbe:
        httpGet: { path: /health, port: http }
        periodSeconds: 1
        failureThreshold: {{ int .Values.startupSeconds }}
      readinessProbe:
        httpGet: { path: /health, port: http }
        periodSeconds: 5
        timeoutSeconds: 3
        failureThreshold: 2
      livenessProbe:
        httpGet: { path: /health, port: http }
        periodSeconds: 10
        timeoutSeconds: 5
      {{- end }}
      lifecycle:
        preStop:
          sleep: { seconds: {{ .Values.preStopSeconds }} }
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: cache, mountPath: /cache }
        - { name: shm, mountPath: /dev/shm }
        - { name: tmp, mountPath: /tmp }
  volumes:
    - name: cache
      {{- with .Values.cacheClaimName }}
      persistentVolumeClaim: { claimName: {{ quote . }} }
      {{- else }}
      emptyDir: {}
      {{- end }}
    # NCCL uses this between cards that have no direct link.
    - name: shm
      emptyDir: { medium: Memory }
    - name: tmp
      emptyDir: {}
{{- end }}
{{- end }}
