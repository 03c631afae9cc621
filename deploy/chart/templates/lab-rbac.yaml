{{- if .Values.lab.enabled }}
{{- $name := include "palisade.name" . }}
{{- $nodes := list }}
{{- $pods := list }}
{{- $workloads := list }}
{{- range include "palisade.labNodes" . | fromJsonArray }}
  {{- $nodes = append $nodes .name }}
  {{- $pods = append $pods .pod }}
  {{- $workloads = append $workloads (trimSuffix "-0" .pod) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "palisade.metadata" (list . "lab-ceph") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-lab-ceph
rules:
  - {apiGroups: [""], resources: [nodes], resourceNames: {{ toJson $nodes }}, verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- if .Values.rbac.openshift }}
  {{- range (.Files.Get "files/roles.yaml" | fromYaml).privileged }}
  - {{ toJson . }}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-lab-ceph
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-lab-ceph}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-lab-ceph, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "palisade.metadata" (list . "lab-ceph") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-lab-spec, {{ $name }}-lab-node], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-lab-state, {{ $name }}-lab-cluster], verbs: [get, patch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-lab-identity, {{ $name }}-lab-key, {{ $name }}-lab-node-key], verbs: [get]}
  - {apiGroups: [""], resources: [pods], resourceNames: {{ toJson $pods }}, verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction], resourceNames: {{ toJson $pods }}, verbs: [create]}
  - {apiGroups: [apps], resources: [statefulsets], resourceNames: {{ toJson $workloads }}, verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "palisade.metadata" (list . "lab-state") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-lab-state], verbs: [get]}
{{- range $role, $accounts := dict "lab-ceph" (list "lab-ceph") "lab-state" (list "controller" "node") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "palisade.metadata" (list $ $role) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-{{ $role }}}
subjects:
  {{- range $accounts }}
  - {kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ $.Release.Namespace }}}
  {{- end }}
{{- end }}
{{- end }}
