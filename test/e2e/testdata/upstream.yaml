{{/* What Kubernetes' storage tests are told about the driver. The value is the StorageClass that they copy. */}}
{{$cephFS := eq . "cephfs"}}
StorageClass: {FromExistingClassName: {{.}}}
SnapshotClass: {FromExistingClassName: palisade}
{{if not $cephFS}}
VolumeAttributesClass: {FromExistingClassName: fast} # CephFS has no I/O limits
{{end}}
DriverInfo:
  Name: palisade.rbd.csi
  SupportedSizeRange: {Min: 1Gi}
  {{if not $cephFS}}SupportedFsType: {ext4: {}, xfs: {}}{{end}}
  SupportedMountOption: {noatime: {}}
  TopologyKeys: [topology.palisade.rbd.csi/ceph]
  StressTestOptions: {NumPods: 6, NumRestarts: 3}
  VolumeSnapshotStressTestOptions: {NumPods: 4, NumSnapshots: 4}
  VolumeModifyStressTestOptions: {NumPods: 6}
  Capabilities:
    RWX: {{$cephFS}}
    block: {{not $cephFS}}
    capReadOnlyMany: true
    controllerExpansion: true
    exec: true
    fsGroup: true
    multipods: true
    multiplePVsSameID: true
    nodeExpansion: {{not $cephFS}} # a quota grows with no help from the node
    offlineExpansion: true
    onlineExpansion: true
    persistence: true
    pvcDataSource: true
    readWriteOncePod: true
    snapshotDataSource: true
    topology: true
