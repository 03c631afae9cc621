# A pod that notes the time and its node every second. Turn that node off, and the list goes on from another.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: diary
spec:
  selector:
    matchLabels: {app: diary}
  template:
    metadata:
      labels: {app: diary}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: diary
          image: docker.io/library/busybox:1
          command: [sh, -ec, 'while sleep 1; do echo "$(date) $NODE" >>/data/diary; sync /data/diary; done']
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: palisade
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 1Gi}
