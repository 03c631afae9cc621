{{/* The objects that the tests create. The fields are those of the Go types of the same names. */}}

{{define "claim"}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{.Name}}{{if not .Lasting}}, labels: {e2e/brief: "true"}{{end}}}
spec:
  accessModes: [{{or .Access "ReadWriteOnce"}}]
  resources: {requests: {storage: 320Mi}}
  {{with .Class}}storageClassName: {{.}}{{end}}
  {{with .Attributes}}volumeAttributesClassName: {{.}}{{end}}
  {{if .Block}}volumeMode: Block{{end}}
  {{with .Source}}dataSource: {{.}}{{end}}
{{end}}

{{define "pod"}}
apiVersion: v1
kind: Pod
metadata: {name: {{.Name}}, labels: {e2e/brief: "true"}}
spec:
  terminationGracePeriodSeconds: 1
  {{with .Node}}
  nodeSelector: {kubernetes.io/hostname: {{.}}}
  {{else}}
  # node-4 joins and leaves again while other tests' pods are running.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [node-4]}]}]
  {{end}}
  {{with .Group}}securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: {{.}}}{{end}}
  containers:
    - name: main
      image: localhost/workload:e2e
      {{if .Block}}volumeDevices{{else}}volumeMounts{{end}}: [{name: data, {{if .Block}}devicePath{{else}}mountPath{{end}}: /data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: {{.Claim}}}}]
{{end}}

{{define "pair"}}
apiVersion: v1
kind: Pod
metadata: {name: {{.Name}}, labels: {e2e/brief: "true"}}
spec:
  terminationGracePeriodSeconds: 1
  nodeSelector: {kubernetes.io/hostname: node-2}
  containers:
    - name: main
      image: localhost/workload:e2e
      {{with .Script}}command: [sh, -ec, {{printf "%q" .}}]{{end}}
      volumeMounts: [{name: left, mountPath: /left}, {name: right, mountPath: /right}]
  volumes:
    - {name: left, persistentVolumeClaim: {claimName: {{.Name}}-left}}
    - {name: right, persistentVolumeClaim: {claimName: {{.Name}}-right}}
{{end}}

{{define "writer"}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: {{.Name}}}
spec:
  selector: {matchLabels: {writer: {{.Name}}}}
  template:
    metadata:
      labels: {writer: {{.Name}}}
      {{if .OptOut}}annotations: {palisade.rbd.csi/failover: "false"}{{end}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: e2e/preferred, operator: Exists}]}}
      containers:
        - name: main
          image: localhost/workload:e2e
          command: [writer, {{if .Block}}/data{{else}}/data/records{{end}}, /journals/{{.Name}}, $(NODE)]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          volumeMounts:
            - {name: journals, mountPath: /journals}
            {{if not .Block}}- {name: data, mountPath: /data}{{end}}
          {{if .Block}}volumeDevices: [{name: data, devicePath: /data}]{{end}}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: {{.Name}}}}
        - {name: journals, hostPath: {path: {{.Journals}}, type: DirectoryOrCreate}}
{{end}}
