# What the plain manifests need to reach your Ceph. With Helm, only the Secret is needed.
apiVersion: v1
kind: Namespace
metadata:
  name: palisade-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: palisade-cluster
  namespace: palisade-system
data:
  config.json: |
    [{"clusterID": "ceph", "monitors": ["192.0.2.1:6789", "192.0.2.2:6789", "192.0.2.3:6789"]}]
---
apiVersion: v1
kind: Secret
metadata:
  name: palisade-ceph
  namespace: palisade-system
stringData:
  userID: palisade
  userKey: what "ceph auth get-key client.palisade" prints
