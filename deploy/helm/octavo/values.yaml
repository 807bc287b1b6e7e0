# Build the Dockerfile and push it to your registry: no image is published.
image: octavo:cuda
imagePullSecrets: []

# A hub id or a folder. Empty serves the default model.
model: ""
# More options for `octavo serve`.
args: []
# Cards a pod, which is also its tensor-parallel size. 0 serves on the CPU.
gpus: 1
# Pods a replica, each one stage of a pipeline. More than 1 needs the LeaderWorkerSet controller, and the key
# OCTAVO_NODE_SECRET in the Secret below.
nodes: 1
# Ignored while keda.enabled.
replicas: 1

# A Secret whose keys become environment variables, such as HF_TOKEN and VLLM_API_KEY.
secretName: ""
env: []

# A PersistentVolumeClaim for downloaded models. With none, each pod downloads its own copy.
cacheClaimName: ""

# How long a pod may take to download and load its model.
startupSeconds: 1800
# A stopping pod keeps taking requests for this long, while load balancers forget it...
preStopSeconds: 10
# ...and then running streams have this long to finish.
shutdownTimeoutSeconds: 30

resources:
  requests:
    cpu: "4"
    memory: 8Gi
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
# An update needs a spare card. Without one, use {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}, which is a
# LeaderWorkerSet's default.
strategy: {}

service:
  type: ClusterIP
  port: 8000

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs KEDA, and a Prometheus that scrapes through the ServiceMonitor.
keda:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 4
  # Waiting requests a replica.
  queueDepth: 5
