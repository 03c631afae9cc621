# Each zone's volumes in that zone's pool. It needs topology.kubernetes.io/zone in the chart's domainLabels.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: palisade-zonal
provisioner: palisade.rbd.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  topologyConstrainedPools: |
    [{"poolName": "rbd-a", "domainSegments": [{"domainLabel": "zone", "value": "a"}]},
     {"poolName": "rbd-b", "domainSegments": [{"domainLabel": "zone", "value": "b"}]}]
---
# Volumes that stay with the host of their first pod. Failover leaves such pods where they are.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: palisade-pinned
provisioner: palisade.rbd.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  pool: rbd
  pinTo: hostname
