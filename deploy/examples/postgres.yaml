# PostgreSQL on a claim, for docs/first-hour.md. It takes connections only from inside its own pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      # Nothing can fail over while the lab Ceph's own node is down, so the database keeps off that one.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              namespaceSelector: {}
              labelSelector:
                matchLabels: {app.kubernetes.io/name: palisade, app.kubernetes.io/component: lab-ceph}
      containers:
        - name: postgres
          image: docker.io/library/postgres:18
          command:
            - sh
            - -ec
            - |
              if [ ! -d "$PGDATA" ]; then
                rm -rf /data/new
                initdb --pgdata=/data/new
                mv /data/new "$PGDATA"
                sync /data
              fi
              chmod 700 "$PGDATA"
              exec postgres
          env:
            - {name: PGDATA, value: /data/postgres}
          readinessProbe:
            exec: {command: [pg_isready]}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: palisade
        accessModes: [ReadWriteOncePod]
        resources:
          requests: {storage: 2Gi}
