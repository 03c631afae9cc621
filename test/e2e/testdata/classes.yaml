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
