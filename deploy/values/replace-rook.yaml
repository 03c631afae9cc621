# With rook.yaml: Palisade in place of Rook's RBD driver, which must be turned off first. See docs/migration.md.
driverName: rook-ceph.rbd.csi.ceph.com
# The classes, PVs and snapshots that are there already name Rook's Secrets.
rbac:
  readSecrets: true
storageClasses:
  enabled: false
snapshots:
  className: palisade-rook
