{{- if .Values.lab.enabled }}
{{- $lab := .Values.lab }}
{{- $name := include "palisade.name" . }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (print $name "-lab-key") }}
{{- /* The storage nodes make the driver's keys, unless the values give one or release 0.1.0 has made it. */}}
{{- $madeByNodes := dig "metadata" "ownerReferences" list $earlier }}
{{- if and $lab.key $madeByNodes }}
  {{- fail "nothing was changed: the lab Ceph has made its own keys, so lab.key can be set only at an install" }}
{{- end }}
{{- $key := $lab.key | default (and (not $madeByNodes) (dig "data" "userKey" "" $earlier | b64dec)) }}
{{- if $key }}
{{- $nodeUser := "palisade-node" }}
{{- $nodeKey := include "palisade.labNodeKey" $key }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "palisade.metadata" (list . "lab-key") | nindent 2 }}
data:
  userID: {{ b64enc "palisade" }}
  userKey: {{ b64enc $key }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "palisade.metadata" (list . "lab-node-key") | nindent 2 }}
data:
  userID: {{ b64enc $nodeUser }}
  userKey: {{ b64enc $nodeKey }}

{{- /*
An upgrade leaves the lab Ceph running, so one from before the nodes had a key must be told of it before they get it.
Argo CD runs this hook before a first install too, when OpenShift's service account for it does not exist yet.
*/}}
{{- $canRun := or .Release.IsUpgrade (not .Values.rbac.openshift) }}
{{- if and $canRun (not $lab.nodes) (not (lookup "v1" "Secret" .Release.Namespace (print $name "-lab-node-key"))) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "palisade.metadata" (list . "lab-admit") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  nodeKey: {{ b64enc $nodeKey }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "palisade.metadata" (list . "lab-admit") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  template:
    spec:
      restartPolicy: Never
      {{- include "palisade.labPod" . | nindent 6 }}
      nodeName: {{ (include "palisade.labHost" . | fromJson).name | quote }}
      tolerations: [{operator: Exists}]
      {{- if .Values.rbac.openshift }}
      serviceAccountName: {{ $name }}-node
      {{- end }}
      automountServiceAccountToken: false
      containers:
        - name: admit
          {{- include "palisade.labImage" . | nindent 10 }}
          command: [palisade-ceph, admit-nodes, /key/nodeKey]
          args: {{ include "palisade.labPools" . }}
          securityContext: {privileged: {{ .Values.node.selinux | default false }}}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: key, mountPath: /key}
      volumes:
        - {name: data, hostPath: {path: {{ quote $lab.directory }}, type: DirectoryOrCreate}}
        - {name: key, secret: {secretName: {{ $name }}-lab-admit}}
{{- end }}
{{- end }}
{{- end }}
