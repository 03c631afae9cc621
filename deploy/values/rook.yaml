# A Ceph that Rook runs; install into Rook's namespace. Tested with stand-ins for Rook's objects, and not beside Rook.
ceph:
  clusterID: rook-ceph
  configMap:
    name: rook-ceph-csi-config
    key: csi-cluster-config-json
  # Rook's node key may not remove blocklist entries, so both plugins use the provisioner's.
  secret: rook-csi-rbd-provisioner
  pool: replicapool
