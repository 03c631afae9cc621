{{- $name := include "palisade.name" . }}
{{- with include "palisade.kms" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list $ "kms") | nindent 2 }}
data:
  config.json: {{ quote . }}
{{- end }}
{{- /* The kubelet brings the Secret to the nodes. The controller reads it only for "palisade keys". */}}
{{- with (include "palisade.encryption" . | fromJson).secret }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "palisade.metadata" (list $ "passphrase") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote . }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "palisade.metadata" (list $ "passphrase") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-passphrase}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ $.Release.Namespace }}}
{{- end }}
