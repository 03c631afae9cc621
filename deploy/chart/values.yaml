# The name that StorageClasses and PVs refer to. It cannot change once volumes exist.
driverName: palisade.rbd.csi
# Tells apart the nodes of Kubernetes clusters that share one Ceph. Empty means the start of the UID of kube-system.
# It cannot change once volumes exist.
instance: ""

image:
  repository: localhost/palisade
  # "make image" builds dev. The chart of a release has its version here.
  tag: dev
imagePullPolicy: IfNotPresent
imagePullSecrets: []

log:
  level: info
  format: text

# The Ceph to use, unless lab.enabled is set.
ceph:
  # A name of your choice. It is part of every volume's id, so it cannot change later.
  clusterID: ceph
  # For example ["10.0.0.1:6789", "10.0.0.2:6789"].
  monitors: []
  # In place of monitors: a ConfigMap in this namespace that holds ceph-csi's cluster file.
  # Rook's name, rook-ceph-csi-config, also stands for the ConfigMaps that have replaced it in later releases.
  configMap:
    name: ""
    key: config.json
  # A Secret in this namespace with the keys userID and userKey.
  secret: palisade-ceph
  # Such a Secret for the nodes, with a key that cannot remove a blocklist entry. Empty gives them ceph.secret.
  nodeSecret: ""
  # The pool of the chart's StorageClasses.
  pool: rbd
  # The CephFS filesystem that serves ReadWriteMany filesystem claims of every block class. Empty means the lab's
  # filesystem, shared, or else none.
  filesystem: ""
  # Secrets like ceph.secret, with other keys for CephFS volumes. Where one is not named or does not exist,
  # that plugin's usual key serves.
  cephfsSecrets:
    controller: ""
    node: ""
  # The pool for node records and the fence ledger. Empty means ceph.pool. Once volumes exist, a change is refused.
  statePool: ""
  # To move the state on purpose: the pool that has it now. See "Moving the state pool" in docs/runbook.md.
  moveStateFrom: ""

# A Ceph for labs of up to about ten nodes. See docs/bundled-ceph.md.
lab:
  enabled: false
  image:
    repository: localhost/palisade-lab-ceph
    tag: dev
  # The storage nodes. Three or more survive the loss of one. For example:
  #   - {name: node-1, devices: [/dev/disk/by-id/nvme-example]}
  #   - {name: node-2, size: 200G}   # no devices: a sparse file in lab.directory
  #   - {name: node-3, retire: true} # its data moves to the others
  # Empty means one node, with the next three values.
  nodes: []
  # Empty means the node of an earlier install, or else the first that takes pods.
  node: ""
  # The monitor's address. Empty means that node's InternalIP.
  address: ""
  # An empty disk in place of the sparse file, such as /dev/sdb.
  device: ""
  # Where on each host the monitor's data and the sparse file are. Uninstalling leaves it there.
  directory: /var/lib/palisade-lab
  # The size of a sparse file when it is made.
  size: 50G
  # Give each storage node a pool of one copy, and make the class palisade-local, whose pods follow their volume.
  local: false
  # The type of the driver's keys when they are made: aes, or aes256k, for which the kernel's clients need Linux 7.0.
  keyType: aes
  # The controller's Ceph key, from which the nodes' is made. Empty lets Ceph make both.
  key: ""
  # With three nodes or more: for their NoSchedule taints, beyond Kubernetes' own.
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 1Gi}

failover:
  enabled: true
  # How long a node may be silent before its pods are deleted. Raise it where nodes drop off the network for longer.
  # The annotation palisade.rbd.csi/failover-after replaces it for a pod, a claim, a namespace or a node.
  afterSeconds: 15

# Node labels that become topology domains, named by their last part. Every node must have them all.
domainLabels: [kubernetes.io/hostname]

controller:
  replicas: 2
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  extraArgs: []
  httpPort: 9818
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}

node:
  # The kubelet's --root-dir, spelt as the kubelet has it, even where another name leads to the same folder.
  kubeletDir: /var/lib/kubelet
  # auto, krbd or fuse.
  mounter: auto
  # How often a mounted filesystem is trimmed, unless its class has trimEvery. "never" turns that off.
  trimEvery: 7d
  # The host's kernel modules, from which the plugin loads rbd. Empty mounts none.
  modulesDir: /lib/modules
  # Mount volumes with their pod's SELinux label, so that the kubelet need not relabel each file. Set it where
  # SELinux is enforcing.
  selinux: false
  priorityClassName: system-node-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  extraArgs: []
  # On the node's own address, so it must be free on every node.
  httpPort: 9819
  resources:
    requests: {cpu: 20m, memory: 64Mi}

sidecars:
  provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
  attacher: registry.k8s.io/sig-storage/csi-attacher:v4.13.1
  resizer: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
  snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
  snapshotMetadata: registry.k8s.io/sig-storage/csi-snapshot-metadata:v1.1.0
  resources:
    requests: {cpu: 10m, memory: 32Mi}

storageClasses:
  enabled: true
  # The class that lets the pods of one node share a ReadWriteOnce volume.
  name: palisade
  # The class with "exclusivity: pod". Empty leaves it out.
  exclusiveName: palisade-exclusive
  # Make the first class the cluster's default. "auto" does so with the lab Ceph.
  default: auto
  reclaimPolicy: Delete
  # More parameters for all of the chart's classes.
  parameters: {}

# An encrypted class, which is made if secret or kmsID is set. See docs/encryption.md.
encryption:
  className: palisade-encrypted
  # A Secret in this namespace with encryptionPassphrase or, for a Vault without a role, vaultToken.
  secret: ""
  # The entry of kms that wraps the class's keys. Empty means the Secret's passphrase.
  kmsID: ""
  # Vaults by the encryptionKMSID that any class may name. For example:
  #   vault: {encryptionKMSType: vault-transit, vaultAddress: "https://vault:8200", vaultTransitKey: volumes, vaultRole: palisade}
  kms: {}

snapshots:
  # "auto" runs the snapshotter and makes the class if the cluster has the snapshot CRDs.
  enabled: auto
  # "auto" also turns on group snapshots, and makes their class, if the cluster has their CRDs at version v1.
  groups: auto
  # The name of the VolumeSnapshotClass, and of the VolumeGroupSnapshotClass.
  className: palisade
  # Use those classes for snapshots that name none. "auto" does so unless this driver has another default class.
  default: auto
  # Let the controller make and prune the VolumeSnapshots that annotations ask for. See docs/backup.md.
  schedules: true

# The service that tells backup tools a snapshot's allocated and changed blocks. It needs the SnapshotMetadataService CRD.
snapshotMetadata:
  enabled: false
  # A TLS Secret in this namespace for the host RELEASE-snapshot-metadata.NAMESPACE.svc, and its authority as PEM.
  # Empty means a generated certificate, which lasts ten years and which upgrades keep.
  tlsSecret: ""
  caCert: ""

monitoring:
  # "auto" makes a PodMonitor and a PrometheusRule if the cluster has the Prometheus Operator's CRDs.
  enabled: auto
  alerts: true
  # Labels for both, by which your Prometheus selects them.
  labels: {}
  # A ConfigMap with a Grafana dashboard. "auto" makes it along with the PodMonitor.
  dashboard: auto
  # The labels by which Grafana's sidecar finds that ConfigMap.
  dashboardLabels: {grafana_dashboard: "1"}

test:
  # How long "helm test" waits for its volume. Cleaning up may take a minute more, and Helm's own --timeout is 5m.
  timeoutSeconds: 210

rbac:
  # Let the sidecars read Secrets in every namespace. Only classes that name Secrets, as ceph-csi's do, need it.
  readSecrets: false
  # Grant the node plugin OpenShift's privileged SecurityContextConstraints.
  openshift: false
