{{- $gpus := int .Values.gpus }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if $gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}
{{- end }}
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
  template:
    metadata:
      labels: {{- include "octavo.labels" . | nindent 8 }}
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
            - --shutdown-timeout={{ .Values.shutdownTimeoutSeconds }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.env }}
          {{- with .Values.secretName }}
          envFrom:
            - secretRef: { name: {{ quote . }} }
          {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          resources: {{ toJson $resources }}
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
