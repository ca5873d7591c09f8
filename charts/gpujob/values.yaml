mesos:
  # Required. host:port or URLs, separated by commas, or zk://host:port,.../path.
  master: ""
  # The roles to take offers under.
  roles: ["gpujob"]
  # Names the framework, the Lease and the ConfigMap with the framework id. Changing it registers a new framework.
  frameworkName: "gpujob"
  # The framework's principal. Defaults to the one that the credentials stand for.
  principal: ""
  # An existing Secret with the keys username and password.
  basicAuthSecret: ""
  # Instead: an existing Secret whose key authorization holds the whole header value.
  authorizationSecret: ""
  # An existing Secret whose key authorization is sent to agents for reading logs.
  agentAuthorizationSecret: ""
  # An existing Secret whose key ca.crt holds the authorities to trust. Turns on TLS.
  caSecret: ""
  # Reconnect after this long without a heartbeat.
  silenceSeconds: 50

# The namespaces whose jobs are run, and the only ones with permissions. Empty means all.
watchNamespaces: []
# The Unix user of steps, as USER or NAMESPACE=USER, where {namespace} in USER stands for the job's. Defaults to nobody.
taskUsers: []
# Namespaces that may share a Unix user and private images, or * for all. Otherwise a user serves only the first namespace that used it.
trustedNamespaces: []
# Users that runAsUser may name, as USER or NAMESPACE=USER.
allowUsers: []
# Folders of the agents that jobs may name, as PATH or NAMESPACE=PATH.
allowHostPaths: []
# How long a standby waits for a leader that has died.
leaseDurationSeconds: 15
# Add a FlowSchema, so that a busy API server serves the Lease ahead of the controller's other requests.
leaseFlowSchema: true
# How long an unreachable task is waited for under Relaunch, and by a deletion.
unreachableGraceSeconds: 300
# How often a step runs again after failures that are not its own.
infrastructureRetries: 10
# How long a workspace's volume is kept if its job vanishes without releasing it; 0 to destroy it at once.
keepLeakedVolumesHours: 168
# How long a step lets smaller ones pass before agents are reserved for it.
drainAfterSeconds: 20
# How long a step waits before it goes ahead of higher priorities and lighter users; 0 for never.
promoteAfterHours: 40
# After how long a namespace's past use counts half in the order; 0 to forget it at once.
shareHalfLifeHours: 168
# How long a task of a preemptible job runs before it may be preempted.
minRunSeconds: 600
# How long all of a task's GPUs may be idle before the task is stopped for any step that waits for them; 0 for never.
reclaimIdleMinutes: 0
# How long an agent is avoided after it has failed work that then succeeded elsewhere, or has had a bad GPU. With 0, only a
# namespace that has met a bad GPU avoids its agent.
quarantineSeconds: 3600
# The agent attribute that names the GPU model, for `gpujob usage`.
modelAttribute: gpu_model
# Copy the end of a failed step's output into its status.
logTail: true
# How often the executor measures a running step's memory; 0 for never.
memorySampleSeconds: 10
# The package index for Python environments. Defaults to uv's. Its login goes in the Secret gpujob-python-index of each job's
# namespace, with the keys username and password.
pythonIndex: ""
# A folder on every agent, which every user may write to, in which agents keep Python environments.
pythonCache: "/var/tmp"
# How much an agent keeps there for each Unix user.
pythonCacheSize: "20Gi"

# Where `gpujob executor --write` has installed the executor on every agent. Agents that authenticate executors need this.
# Without it, agents fetch the executor from the controller, through a NodePort Service.
executorPath: ""
# The HOST:PORT at which agents reach that Service. Defaults to the IP of the leader's node, with the node port.
advertiseAddress: ""
executorService:
  # The address to listen on; [::] on an IPv6 cluster.
  host: "0.0.0.0"
  # The port to listen on, and that of the Service. A NetworkPolicy must let agents reach it.
  port: 5057
  # The port on the nodes; 0 lets Kubernetes choose.
  nodePort: 0

server:
  # Run the server for logs, files, usage and uploads. Only one release in a cluster can.
  enabled: false
  # While none is ready, no namespace in the cluster finishes deleting.
  replicas: 2
  # The address to listen on; [::] on an IPv6 cluster.
  host: "0.0.0.0"
  # The port to listen on, and that of its Service.
  port: 8443
  # An existing Secret with tls.crt and tls.key for SERVICE.NAMESPACE.svc. Without it the server issues its own.
  tlsSecret: ""
  # The authority (PEM) that signs it. Defaults to the Secret's ca.crt.
  caBundle: ""
  # Instead: annotations that have the authority injected, such as cert-manager.io/inject-ca-from.
  apiServiceAnnotations: {}
  # As on a container.
  resources: {"requests": {"cpu": "100m", "memory": "128Mi"}}

imageProxy:
  # The HOST:PORT at which the agents and the controller reach the proxy's Service. Turns the proxy on, and needs
  # server.enabled, allowRegistries and tlsSecret.
  address: ""
  # The hosts that the proxy may reach, such as docker.io, HOST:PORT or *.DOMAIN.
  allowRegistries: []
  # An existing Secret with tls.crt and tls.key for the HOST of address. Agents must trust the certificate.
  tlsSecret: ""
  # An existing Secret whose key ca.crt holds the private authorities that sign the proxy's and the registries' certificates.
  caSecret: ""
  # The registry of an image whose name has none.
  defaultRegistry: "docker.io"
  # The agents' platform, such as linux/arm64. Defaults to the server's.
  platform: ""
  # The port to listen on, and that of the Service.
  port: 5443
  # NodePort, LoadBalancer or ClusterIP.
  serviceType: "NodePort"
  # The port on the nodes; 0 lets Kubernetes choose.
  nodePort: 0

store:
  # Holds uploads, results and archived output: s3://BUCKET/PREFIX, or file:///PATH for a folder that the agents mount too.
  url: ""
  # The address of an S3 server other than Amazon's.
  endpoint: ""
  # The bucket's region.
  region: ""
  # An existing Secret whose key ca.crt holds a private authority that signs the S3 server's certificate.
  caSecret: ""
  # An existing Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  credentialsSecret: ""
  # Instead: get credentials from the cloud, which may mean asking its metadata service.
  cloudCredentials: false
  # For file:///PATH, the source of the volume that is mounted there, such as {persistentVolumeClaim: {claimName: NAME}}.
  volume: {}
  # How long it keeps what no job names any more.
  retentionDays: 30
  # The most that a namespace keeps there, unless it has a GpuQuota with spec.storage.
  quota: "1Ti"
  # The largest upload.
  maxUpload: "5Gi"

log:
  # The least severe level shown.
  level: "info"
  # text or json.
  format: "text"

metrics:
  # The address to listen on; [::] on an IPv6 cluster.
  host: "0.0.0.0"
  # The port to listen on.
  port: 8080
  # Create a ServiceMonitor. Needs the Prometheus operator.
  serviceMonitor: false
  # Create a PrometheusRule with alerts.
  prometheusRule: false
  # Create a ConfigMap with a Grafana dashboard.
  dashboard: false
  # Labels for those three, by which Prometheus and Grafana find them.
  labels: {}

# Install and upgrade the CRDs. Turn it off for every release but one.
installCrds: true

image:
  # Where you pushed the image built from the Dockerfile.
  repository: "gpujob"
  # Defaults to the chart's appVersion.
  tag: ""
  # As on a container.
  pullPolicy: "IfNotPresent"
  # The names of existing Secrets.
  pullSecrets: []

serviceAccount:
  # For the accounts of the controller and the server, such as eks.amazonaws.com/role-arn.
  annotations: {}

# One leads and the rest stand by.
replicas: 2
# As on a container.
resources: {"requests": {"cpu": "100m", "memory": "128Mi"}}
# As on a pod.
podAnnotations: {}
# As a pod's securityContext, such as {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch} for store.volume.
podSecurityContext: {}
# As on a pod.
nodeSelector: {}
# As on a pod.
tolerations: []
# As on a pod.
affinity: {}
# As on a pod.
priorityClassName: ""
