# A snapshot of the claim of statefulset.yaml, a claim restored from it, and a clone.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: diary
spec:
  volumeSnapshotClassName: palisade
  source:
    persistentVolumeClaimName: data-diary-0
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: diary-restored
spec:
  storageClassName: palisade
  dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: diary}
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: diary-clone
spec:
  storageClassName: palisade
  dataSource: {kind: PersistentVolumeClaim, name: data-diary-0}
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
