# The cluster's own snapshot controller, which a distribution would bring.
apiVersion: v1
kind: ServiceAccount
metadata: {name: snapshot-controller, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: snapshot-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: snapshot-controller, namespace: kube-system}]
---
apiVersion: v1
kind: Pod
metadata: {name: snapshot-controller, namespace: kube-system}
spec:
  nodeName: node-1
  serviceAccountName: snapshot-controller
  containers:
    - {name: main, image: "registry.k8s.io/sig-storage/snapshot-controller:v8.7.1"}
