# Files that pods on many nodes write at once. It needs the lab Ceph, or the Helm value ceph.filesystem.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: uploads
spec:
  storageClassName: palisade
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
