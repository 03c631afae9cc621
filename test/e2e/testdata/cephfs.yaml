apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: cephfs}
provisioner: palisade.rbd.csi
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
parameters: {fsName: shared}
