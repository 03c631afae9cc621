# Generated from ../chart by "make manifests". Apply ../examples/ceph.yaml first, with your monitors and key.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: palisade-controller
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: palisade
      app.kubernetes.io/instance: palisade
      app.kubernetes.io/component: controller
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: palisade-controller
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: controller
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: palisade-node
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: node
---
# The values that volumes depend on. It outlasts an uninstall, so that the next install can be checked against it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: palisade-identity
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: identity
  annotations:
    helm.sh/resource-policy: keep
data:
  ceph.clusterID: ceph
  ceph.statePool: rbd
  driverName: palisade.rbd.csi
  instance: ""
  lab.enabled: "false"
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: palisade
provisioner: palisade.rbd.csi
parameters:
  clusterID: ceph
  pool: rbd
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: palisade-exclusive
provisioner: palisade.rbd.csi
parameters:
  clusterID: ceph
  exclusivity: pod
  pool: rbd
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: palisade-attacher
rules:
  - {"apiGroups":[""],"resources":["persistentvolumes"],"verbs":["get","list","watch","patch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["csinodes"],"verbs":["get","list","watch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["volumeattachments"],"verbs":["get","list","watch","patch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["volumeattachments/status"],"verbs":["patch"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: palisade-controller
rules:
  - {"apiGroups":[""],"resources":["namespaces","nodes","pods","persistentvolumes","persistentvolumeclaims"],"verbs":["get","list","watch"]}
  - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["get","list","watch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["volumeattachments"],"verbs":["list","watch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["storageclasses","volumeattributesclasses"],"verbs":["list"]}
  - {"apiGroups":["snapshot.storage.k8s.io"],"resources":["volumesnapshotclasses"],"verbs":["list"]}
  - {"apiGroups":["groupsnapshot.storage.k8s.io"],"resources":["volumegroupsnapshotclasses"],"verbs":["list"]}
  - {"apiGroups":["authorization.k8s.io"],"resources":["subjectaccessreviews"],"verbs":["create"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: palisade-failover
rules:
  - {"apiGroups":[""],"resources":["nodes","nodes/status","pods/status"],"verbs":["patch"]}
  - {"apiGroups":[""],"resources":["pods"],"verbs":["delete"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: palisade-node
rules:
  - {"apiGroups":[""],"resourceNames":["kube-system"],"resources":["namespaces"],"verbs":["get"]}
  - {"apiGroups":[""],"resources":["nodes","persistentvolumes"],"verbs":["get"]}
  - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: palisade-provisioner
rules:
  - {"apiGroups":[""],"resources":["persistentvolumes"],"verbs":["get","list","watch","create","patch","delete"]}
  - {"apiGroups":[""],"resources":["persistentvolumeclaims"],"verbs":["get","list","watch","update"]}
  - {"apiGroups":[""],"resources":["nodes"],"verbs":["get","list","watch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["storageclasses","csinodes","volumeattachments"],"verbs":["get","list","watch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["volumeattributesclasses"],"verbs":["get"]}
  - {"apiGroups":["snapshot.storage.k8s.io"],"resources":["volumesnapshots"],"verbs":["get","list","watch","update"]}
  - {"apiGroups":["snapshot.storage.k8s.io"],"resources":["volumesnapshotcontents"],"verbs":["get","list"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: palisade-resizer
rules:
  - {"apiGroups":[""],"resources":["persistentvolumes"],"verbs":["get","list","watch","patch"]}
  - {"apiGroups":[""],"resources":["persistentvolumeclaims"],"verbs":["get","list","watch"]}
  - {"apiGroups":[""],"resources":["persistentvolumeclaims/status"],"verbs":["patch"]}
  - {"apiGroups":["storage.k8s.io"],"resources":["volumeattributesclasses"],"verbs":["get","list","watch"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: palisade-attacher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: palisade-attacher}
subjects:
  - {kind: ServiceAccount, name: palisade-controller, namespace: palisade-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: palisade-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: palisade-controller}
subjects:
  - {kind: ServiceAccount, name: palisade-controller, namespace: palisade-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: palisade-failover
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: palisade-failover}
subjects:
  - {kind: ServiceAccount, name: palisade-controller, namespace: palisade-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: palisade-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: palisade-node}
subjects:
  - {kind: ServiceAccount, name: palisade-node, namespace: palisade-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: palisade-provisioner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: palisade-provisioner}
subjects:
  - {kind: ServiceAccount, name: palisade-controller, namespace: palisade-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: palisade-resizer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: palisade-resizer}
subjects:
  - {kind: ServiceAccount, name: palisade-controller, namespace: palisade-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: palisade-leader-election
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: leader-election
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: palisade-leader-election
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: leader-election
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: palisade-leader-election}
subjects:
  - {kind: ServiceAccount, name: palisade-controller, namespace: palisade-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: palisade-node
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: palisade
      app.kubernetes.io/instance: palisade
      app.kubernetes.io/component: node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: palisade
        app.kubernetes.io/instance: palisade
        app.kubernetes.io/component: node
    spec:
      serviceAccountName: palisade-node
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      # Mappings outlive this pod, so they cannot be in its network or PID namespace.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: palisade
          image: localhost/palisade:dev
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --node-id=$(NODE_NAME)
            - --endpoint=unix:///var/lib/kubelet/plugins/palisade.rbd.csi/csi.sock
            - --state-dir=/var/lib/kubelet/plugins/palisade.rbd.csi/state
            - --registration-dir=/var/lib/kubelet/plugins_registry
            - --host-cgroups=/host/cgroup
            # The brackets are for IPv6, and IPv4 may have them too.
            - --http-address=[$(NODE_ADDRESS)]:9819
            - --mounter=auto
            - --domain-labels=kubernetes.io/hostname
            - --kubernetes
            - --driver-name=palisade.rbd.csi
            - --log-level=info
            - --log-format=text
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # On the host's network this is the node's own address, where probes and Prometheus call.
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: PALISADE_DRIVER_NAME, value: "palisade.rbd.csi"}
            - {name: PALISADE_CLUSTER_FILE, value: /etc/palisade/cluster/config.json}
            - {name: PALISADE_CREDENTIALS_DIR, value: /etc/palisade/credentials}
            - {name: PALISADE_CLUSTER_ID, value: "ceph"}
            - {name: PALISADE_STATE_POOL, value: "rbd"}
          ports:
            - {name: http, containerPort: 9819}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          securityContext: {privileged: true}
          resources: {"requests":{"cpu":"20m","memory":"64Mi"}}
          volumeMounts:
            - {name: kubelet, mountPath: "/var/lib/kubelet", mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: cluster, mountPath: /etc/palisade/cluster, readOnly: true}
            - {name: credentials, mountPath: /etc/palisade/credentials, readOnly: true}
      volumes:
        - {name: kubelet, hostPath: {path: "/var/lib/kubelet", type: Directory}}
        - {name: dev, hostPath: {path: /dev}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup}}
        - {name: modules, hostPath: {path: "/lib/modules"}}
        - name: cluster
          configMap:
            name: palisade-cluster
            items: [{key: config.json, path: config.json}]
        - name: credentials
          secret:
            secretName: palisade-ceph
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: palisade-controller
  namespace: palisade-system
  labels:
    app.kubernetes.io/name: palisade
    app.kubernetes.io/instance: palisade
    app.kubernetes.io/component: controller
spec:
  replicas: 2
  # No surge: with a replica on every node, an extra one would have nowhere to run.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: palisade
      app.kubernetes.io/instance: palisade
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: palisade
        app.kubernetes.io/instance: palisade
        app.kubernetes.io/component: controller
      annotations:
        kubectl.kubernetes.io/default-container: palisade
    spec:
      serviceAccountName: palisade-controller
      priorityClassName: "system-cluster-critical"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      securityContext: {"runAsGroup":65532,"runAsNonRoot":true,"runAsUser":65532,"seccompProfile":{"type":"RuntimeDefault"}}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: palisade
                  app.kubernetes.io/instance: palisade
                  app.kubernetes.io/component: controller
      containers:
        - name: palisade
          image: localhost/palisade:dev
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --endpoint=unix:///csi/csi.sock
            - --http-address=:9818
            - --pod=palisade-system/$(POD_NAME)
            - --failover=true
            - --failover-after=15s
            - --kubernetes
            - --driver-name=palisade.rbd.csi
            - --log-level=info
            - --log-format=text
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: PALISADE_DRIVER_NAME, value: "palisade.rbd.csi"}
            - {name: PALISADE_CLUSTER_FILE, value: /etc/palisade/cluster/config.json}
            - {name: PALISADE_CREDENTIALS_DIR, value: /etc/palisade/credentials}
            - {name: PALISADE_CLUSTER_ID, value: "ceph"}
            - {name: PALISADE_STATE_POOL, value: "rbd"}
          ports:
            - {name: http, containerPort: 9818}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"requests":{"cpu":"20m","memory":"64Mi"}}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: cluster, mountPath: /etc/palisade/cluster, readOnly: true}
            - {name: credentials, mountPath: /etc/palisade/credentials, readOnly: true}
        - name: attacher
          image: registry.k8s.io/sig-storage/csi-attacher:v4.13.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            - --timeout=60s
            - --retry-interval-max=10s
            - --default-fstype=ext4
            - --worker-threads=100
            - --leader-election-lease-duration=12s
            - --leader-election-renew-deadline=9s
            - --feature-gates=ReleaseLeaderElectionOnExit=true
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: provisioner
          image: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            - --timeout=150s
            - --retry-interval-max=30s
            - --default-fstype=ext4
            - --extra-create-metadata
            - --feature-gates=ReleaseLeaderElectionOnExit=true
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: resizer
          image: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            - --timeout=150s
            - --retry-interval-max=30s
            - --handle-volume-inuse-error=false
            - --feature-gates=ReleaseLeaderElectionOnExit=true
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - {name: socket, emptyDir: {}}
        - name: cluster
          configMap:
            name: palisade-cluster
            items: [{key: config.json, path: config.json}]
        - name: credentials
          secret:
            secretName: palisade-ceph
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: palisade.rbd.csi
spec:
  attachRequired: true
  podInfoOnMount: true
  fsGroupPolicy: File
  # If this is true, the kubelet relabels nothing and relies on the plugin to mount with the pod's label.
  seLinuxMount: false
