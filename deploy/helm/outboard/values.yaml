# docs/kubernetes.md says how these fit together.

image:
  # The server image, which runs the plugin too. `deploy/images/build` makes it; push it where your nodes can pull it.
  repository: outboard/server
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret of your own in place of the one that the chart makes. Give one wherever the chart is rendered with no access
# to the cluster, as by Argo CD or `helm template`, or each rendering makes new keys.
existingSecret: ""

# One server on each node that has GPUs.
server:
  enabled: true
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # The RuntimeClass that adds NVIDIA's driver. Leave it empty if that is the nodes' default runtime.
  runtimeClassName: nvidia
  # That many simulated GPUs on every node, in place of real ones. nodeSelector and runtimeClassName then do not apply.
  simulate: 0
  # More options for `outboard serve`, such as --gpu-memory=50% or --swap=200G.
  args: []
  # "[::]" where pods have IPv6 addresses.
  listen: 0.0.0.0
  port: 7462
  # Opens the port on the node too, for clients outside the cluster.
  hostPort: false
  # Lets the server check what its workers really hold of a GPU, as NVIDIA's driver names them by the node's ids.
  hostPID: false
  # On the node. It holds tokens' hashes, usage records, caches and the sockets.
  stateDir: /var/lib/outboard-server
  # Swapped-out GPU memory counts against a memory limit, so give --swap a size below it.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # A server that is replaced ends its programs, so an upgrade reaches a node only when you delete its pod.
  updateStrategy: OnDelete
  priorityClassName: ""

# The device plugin, on each node whose pods may use the pool.
plugin:
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # How many of a node's containers may have each GPU at once.
  shares: 8
  # nearest: the GPUs of the node's own server if it has one, and else those of every server. Or local, or all.
  offer: nearest
  # Offers the GPUs to ResourceClaims too, by the DeviceClass gpu.outboard.dev. That needs Kubernetes 1.34, and a
  # container runtime with CDI: containerd 2, containerd 1.7 with enable_cdi, or CRI-O.
  claims: false
  # The memory limit of a pod with no annotation for it, such as 8G or 25%.
  defaultMemory: ""
  maxWeight: 100
  # The highest class that a pod's annotation outboard.dev/class may ask for: interactive, normal or batch.
  maxClass: normal
  # Servers outside the cluster: a Secret whose key `addresses` has their issuers' addresses, one to a line.
  externalServersSecret: ""
  # On the node. It holds the libraries and each pod's token.
  dir: /var/lib/outboard-plugin
  kubeletDir: /var/lib/kubelet
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  priorityClassName: system-node-critical

metrics:
  # Gives the servers a token that can only look, and a Service that lists them.
  enabled: true
  # For the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
