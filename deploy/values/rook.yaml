# A Ceph that Rook runs; install into Rook's namespace. Tested with stand-ins for Rook's objects, and not beside Rook.
ceph:
  # The namespace of the CephCluster.
  clusterID: rook-ceph
  # Given this name, the chart also reads ceph-csi-config, which replaces it from Rook 1.18, and
  # rook-ceph-mon-endpoints. So Rook can be upgraded under a running Palisade.
  configMap:
    name: rook-ceph-csi-config
    key: csi-cluster-config-json
  secret: rook-csi-rbd-provisioner
  nodeSecret: rook-csi-rbd-node
  pool: replicapool
  # Rook's keys for CephFS. The chart also installs where they do not exist.
  cephfsSecrets:
    controller: rook-csi-cephfs-provisioner
    node: rook-csi-cephfs-node
  # For ReadWriteMany claims of block classes, name your CephFilesystem, such as myfs.
  filesystem: ""
rbac:
  # The classes of Rook and ODF name Secrets, and so do copies of them.
  readSecrets: true
