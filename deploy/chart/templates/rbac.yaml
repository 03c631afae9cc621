{{/* A role for each job, from files/roles.yaml. */}}
{{- $name := include "palisade.name" . }}
{{- $wanted := dict "controller" "controller" "provisioner" "controller" "attacher" "controller" "resizer" "controller" "node" "node" }}
{{- if .Values.failover.enabled }}{{ $_ := set $wanted "failover" "controller" }}{{ end }}
{{- if include "palisade.snapshots" . }}{{ $_ := set $wanted "snapshotter" "controller" }}{{ end }}
{{- if and (include "palisade.snapshots" .) (ne (toString .Values.snapshots.schedules) "false") }}
  {{- $_ := set $wanted "schedules" "controller" }}
{{- end }}
{{- if include "palisade.groupSnapshots" . }}{{ $_ := set $wanted "group-snapshotter" "controller" }}{{ end }}
{{- if .Values.snapshotMetadata.enabled }}{{ $_ := set $wanted "snapshot-metadata" "controller" }}{{ end }}
{{- if include "palisade.labLocal" . }}{{ $_ := set $wanted "capacity" "controller" }}{{ end }}
{{- if .Values.rbac.readSecrets }}{{ $_ := set $wanted "secrets" "controller" }}{{ end }}
{{- if .Values.rbac.openshift }}{{ $_ := set $wanted "privileged" "node" }}{{ end }}
{{- $roles := .Files.Get "files/roles.yaml" | fromYaml }}
{{- range list "controller" "node" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "palisade.metadata" (list $ .) | nindent 2 }}
{{- end }}
{{- range $role, $account := $wanted }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $role }}
rules:
  {{- range get $roles $role }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ $account }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "palisade.metadata" (list . "leader-election") | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "palisade.metadata" (list . "leader-election") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-leader-election}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ .Release.Namespace }}}
