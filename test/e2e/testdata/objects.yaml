{{/* The objects that the tests create. The fields are those of the Go types of the same names. */}}

{{define "claim"}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{.Name}}{{if not .Lasting}}, labels: {e2e/brief: "true"}{{end}}}
spec:
  accessModes: [{{or .Access "ReadWriteOnce"}}]
  resources: {requests: {storage: {{or .Size "320Mi"}}}}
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
      {{if .Block}}volumeDevices{{else}}volumeMounts{{end}}: [{name: data, {{if .Block}}devicePath{{else}}mountPath{{end}}: /data{{with .SubPath}}, subPath: {{.}}{{end}}}]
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
apiVersion: {{if eq .Kind "Job"}}batch{{else}}apps{{end}}/v1
kind: {{or .Kind "StatefulSet"}}
metadata: {name: {{.Name}}}
spec:
  {{if eq .Kind "Job"}}
  # Any failure but a disruption ends it for good.
  backoffLimit: 0
  podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]}
  {{else}}
  selector: {matchLabels: {writer: {{.Name}}}}
  {{end}}
  template:
    metadata:
      labels: {writer: {{.Name}}}
      annotations:
        {{if .OptOut}}palisade.rbd.csi/failover: "false"{{end}}
        {{with .After}}palisade.rbd.csi/failover-after: "{{.}}"{{end}}
    spec:
      {{if eq .Kind "Job"}}restartPolicy: Never{{end}}
      terminationGracePeriodSeconds: {{if .StopSeconds}}600{{else}}1{{end}}
      {{with .Node}}nodeSelector: {kubernetes.io/hostname: {{.}}}{{end}}
      {{with .Toleration}}tolerations: [{{.}}]{{end}}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchExpressions: [{key: e2e/preferred, operator: Exists}]}}
      containers:
        - name: main
          image: localhost/workload:e2e
          {{$records := or .Lock .Name}}
          command: [writer, /data{{if not .Block}}/{{$records}}{{end}}, /journals/{{$records}}, $(NODE){{if .Lock}}, lock{{end}}]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          {{with .StopSeconds}}lifecycle: {preStop: {exec: {command: [sleep, "{{.}}"]}}}{{end}}
          volumeMounts:
            - {name: journals, mountPath: /journals}
            {{if not .Block}}- {name: data, mountPath: /data}{{end}}
          volumeDevices:
            {{if .Block}}- {name: data, devicePath: /data}{{end}}
            {{if .OtherDisk}}- {name: other, devicePath: /other}{{end}}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: {{or .Claim .Name}}}}
        - {name: journals, hostPath: {path: {{.Journals}}, type: DirectoryOrCreate}}
        {{with .OtherDisk}}- {name: other, persistentVolumeClaim: {claimName: {{.}}}}{{end}}
{{end}}

{{define "sharedDisk"}}
apiVersion: v1
kind: PersistentVolume
metadata: {name: {{.Name}}}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Mi}
  volumeMode: Block
  local: {path: {{.Device}}}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: {{.Name}}}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Mi}}, volumeMode: Block, storageClassName: "", volumeName: {{.Name}}}
{{end}}
