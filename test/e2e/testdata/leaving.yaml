{{/* What a Rook cluster has. The fields are those of rook, newRook and oldClaim in leaving_test.go. */}}

{{define "rook"}}
apiVersion: v1
kind: Namespace
metadata: {name: rook-ceph}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rook-ceph-csi-config, namespace: rook-ceph}
data:
  csi-cluster-config-json: |
    [{"clusterID":"rook-ceph","monitors":["{{.Monitor}}"],"cephFS":{"subvolumeGroup":""},"rbd":{"radosNamespace":""},"namespace":"rook-ceph"}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rook-ceph-mon-endpoints, namespace: rook-ceph}
data:
  data: a={{.Monitor}}
  csi-cluster-config-json: '[{"clusterID":"rook-ceph","monitors":["{{.Monitor}}"],"namespace":""}]'
---
apiVersion: v1
kind: Secret
metadata: {name: rook-csi-rbd-provisioner, namespace: rook-ceph}
stringData: {userID: csi-rbd-provisioner, userKey: "{{.ProvisionerKey}}"}
---
apiVersion: v1
kind: Secret
metadata: {name: rook-csi-rbd-node, namespace: rook-ceph}
stringData: {userID: csi-rbd-node, userKey: "{{.NodeKey}}"}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: rook-ceph-block}
provisioner: rook-ceph.rbd.csi.ceph.com
allowVolumeExpansion: true
parameters:
  clusterID: rook-ceph
  pool: replicapool
  imageFormat: "2"
  imageFeatures: layering
  csi.storage.k8s.io/fstype: ext4
  csi.storage.k8s.io/provisioner-secret-name: rook-csi-rbd-provisioner
  csi.storage.k8s.io/provisioner-secret-namespace: rook-ceph
  csi.storage.k8s.io/controller-expand-secret-name: rook-csi-rbd-provisioner
  csi.storage.k8s.io/controller-expand-secret-namespace: rook-ceph
  csi.storage.k8s.io/node-stage-secret-name: rook-csi-rbd-node
  csi.storage.k8s.io/node-stage-secret-namespace: rook-ceph
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotContent
metadata: {name: old}
spec:
  driver: rook-ceph.rbd.csi.ceph.com
  deletionPolicy: Delete
  source: {snapshotHandle: {{.Snapshot}}}
  volumeSnapshotRef: {name: old, namespace: default}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: old}
spec: {source: {volumeSnapshotContentName: old}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: shared-files, labels: {e2e/rook: "true"}}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi}
  storageClassName: rook-cephfs
  csi: {driver: rook-ceph.cephfs.csi.ceph.com, volumeHandle: {{.Snapshot}}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: secret-files, labels: {e2e/rook: "true"}}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  storageClassName: rook-ceph-block-encrypted
  csi: {driver: rook-ceph.rbd.csi.ceph.com, volumeHandle: secret,
    volumeAttributes: {staticVolume: "true", pool: rbd, encrypted: "true", encryptionType: file}}
{{end}}

{{/* What Rook 1.20 has in place of the first ConfigMap. The first entry is one that nobody has finished. */}}
{{define "newRook"}}
apiVersion: v1
kind: ConfigMap
metadata: {name: rook-ceph-csi-config, namespace: rook-ceph}
data: {csi-cluster-config-json: "[]"}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ceph-csi-config, namespace: rook-ceph}
data:
  cluster-mapping.json: "[]"
  config.json: |
    [{"clusterID":"unfinished","cephFS":{},"rbd":{},"nfs":{},"readAffinity":{}},
     {"clusterID":"rook-ceph","monitors":["{{.Monitor}}"],"cephFS":{"kernelMountOptions":""},"nfs":{},"readAffinity":{},
      "rbd":{"controllerPublishSecretRef":{"name":"rook-csi-rbd-provisioner","namespace":"rook-ceph"}}}]
{{end}}

{{define "oldClaim"}}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: pv-{{.Name}}
  {{- if not .Static}}
  annotations:
    pv.kubernetes.io/provisioned-by: rook-ceph.rbd.csi.ceph.com
    volume.kubernetes.io/provisioner-deletion-secret-name: rook-csi-rbd-provisioner
    volume.kubernetes.io/provisioner-deletion-secret-namespace: rook-ceph
  finalizers: [external-provisioner.volume.kubernetes.io/finalizer]
  {{- else}}
  labels: {e2e/rook: "true"}
  {{- end}}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 16Mi}
  storageClassName: rook-ceph-block
  persistentVolumeReclaimPolicy: {{if .Static}}Retain{{else}}Delete{{end}}
  claimRef: {namespace: default, name: {{.Name}}}
  {{- with .Zone}}
  nodeAffinity:
    required: {nodeSelectorTerms: [{matchExpressions: [{key: topology.rook-ceph.rbd.csi.ceph.com/zone, operator: In, values: [{{.}}]}]}]}
  {{- end}}
  csi:
    driver: rook-ceph.rbd.csi.ceph.com
    volumeHandle: {{.Handle}}
    fsType: ext4
    volumeAttributes: {clusterID: {{.Cluster}}, pool: {{.Pool}}, imageFeatures: layering, staticVolume: "{{.Static}}"}
    nodeStageSecretRef: {name: rook-csi-rbd-node, namespace: rook-ceph}
    controllerExpandSecretRef: {name: rook-csi-rbd-provisioner, namespace: rook-ceph}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{.Name}}, labels: {e2e/brief: "true"}}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 16Mi}}
  storageClassName: rook-ceph-block
  volumeName: pv-{{.Name}}
{{end}}
