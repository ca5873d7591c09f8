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
# The Unix user of steps, as USER or NAMESPACE=USER. Defaults to nobody.
taskUsers: []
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
# How long a step lets smaller ones pass before an agent is drained for it.
drainAfterSeconds: 20
# Copy the end of a failed step's output into its status.
logTail: true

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

# One leads and the rest stand by.
replicas: 2
# As on a container.
resources: {"requests": {"cpu": "100m", "memory": "128Mi"}}
# As on a pod.
podAnnotations: {}
# As on a pod.
nodeSelector: {}
# As on a pod.
tolerations: []
# As on a pod.
affinity: {}
# As on a pod.
priorityClassName: ""
