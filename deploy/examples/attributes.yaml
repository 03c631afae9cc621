# Limits for a claim, which can change while its pod runs. It needs Kubernetes 1.34 or later.
#
#   kubectl patch pvc data-diary-0 -p '{"spec": {"volumeAttributesClassName": "limited"}}'
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: limited
driverName: palisade.rbd.csi
parameters:
  maxReadIops: "1000"
  maxWriteIops: "500"
  maxReadBps: "104857600"
  maxWriteBps: "52428800"
---
# What a class does not name stays as it was, so lifting the limits takes a class too.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: unlimited
driverName: palisade.rbd.csi
parameters:
  maxReadIops: max
  maxWriteIops: max
  maxReadBps: max
  maxWriteBps: max
