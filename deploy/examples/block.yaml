# A raw block volume that several nodes may open at once, as a virtual machine's live migration needs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: disk
spec:
  storageClassName: palisade
  volumeMode: Block
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
