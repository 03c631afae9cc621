apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: zonal}
provisioner: palisade.rbd.csi
volumeBindingMode: WaitForFirstConsumer
parameters:
  topologyConstrainedPools: |
    [{"poolName": "rbd", "domainSegments": [{"domainLabel": "zone", "value": "b"}]}]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: pinned}
provisioner: palisade.rbd.csi
volumeBindingMode: WaitForFirstConsumer
parameters: {pool: rbd, pinTo: hostname}
---
# Growing a mounted ext4 needs CAP_SYS_RESOURCE, which root lacks on some build machines.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: xfs}
provisioner: palisade.rbd.csi
allowVolumeExpansion: true
parameters: {pool: rbd, csi.storage.k8s.io/fstype: xfs}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: retained}
provisioner: palisade.rbd.csi
parameters: {pool: rbd, retainFor: 1h}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: fast}
driverName: palisade.rbd.csi
parameters: {maxWriteIops: "10000"}
---
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata: {name: slow}
driverName: palisade.rbd.csi
parameters: {maxWriteIops: "10"}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: trimmed}
provisioner: palisade.rbd.csi
parameters: {pool: rbd, trimEvery: 5s}
