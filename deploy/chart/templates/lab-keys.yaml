{{- if .Values.lab.enabled }}
{{- $lab := .Values.lab }}
{{- $name := include "palisade.name" . }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (print $name "-lab-key") }}
{{- /* A Ceph key is a 12-byte header (AES, no date, 16 bytes) and then the secret. */}}
{{- $newKey := print "AQAAAAAAAAAAABAA" (randBytes 16) }}
{{- $key := $lab.key | default (dig "data" "userKey" "" $earlier | b64dec) | default $newKey }}
{{- $nodeUser := "palisade-node" }}
{{- $nodeKey := include "palisade.labNodeKey" $key }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "palisade.metadata" (list . "lab-key") | nindent 2 }}
data:
  userID: {{ b64enc "palisade" }}
  userKey: {{ b64enc $key }}
  # For the lab Ceph, whose pod from an earlier release mounts no other Secret.
  nodeID: {{ b64enc $nodeUser }}
  nodeKey: {{ b64enc $nodeKey }}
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
{{- if and $canRun (not (dig "data" "nodeKey" "" $earlier)) }}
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
  userID: {{ b64enc "palisade" }}
  nodeID: {{ b64enc $nodeUser }}
  nodeKey: {{ b64enc $nodeKey }}
  # The script's ConfigMap is still the earlier release's.
  lab-ceph.sh: {{ .Files.Get "files/lab-ceph.sh" | b64enc }}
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
      containers:
        - name: admit
          {{- include "palisade.labImage" . | nindent 10 }}
          command: [bash, /key/lab-ceph.sh, admit-nodes]
          env:
            - {name: POOLS, value: {{ include "palisade.labPools" . | quote }}}
          securityContext: {privileged: {{ .Values.node.selinux | default false }}}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: key, mountPath: /key}
      volumes:
        - {name: data, hostPath: {path: {{ quote $lab.directory }}, type: DirectoryOrCreate}}
        - {name: key, secret: {secretName: {{ $name }}-lab-admit}}
{{- end }}
{{- end }}
