{{- if .Values.lab.enabled }}
{{- $lab := .Values.lab }}
{{- $name := include "palisade.name" . }}
{{- $host := include "palisade.labHost" . | fromJson }}
{{- $earlierKey := lookup "v1" "Secret" .Release.Namespace (include "palisade.secret" .) | dig "data" "userKey" "" | b64dec }}
{{- /* A Ceph key is a 12-byte header (AES, no date, 16 bytes) and then the secret. */}}
{{- $key := $lab.key | default $earlierKey | default (print "AQAAAAAAAAAAABAA" (randBytes 16)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "palisade.metadata" (list . "lab-key") | nindent 2 }}
data:
  userID: {{ b64enc "palisade" }}
  userKey: {{ b64enc $key }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list . "lab-node") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  node: {{ quote $host.name }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list . "lab-script") | nindent 2 }}
data:
  lab-ceph.sh: |
    {{- .Files.Get "files/lab-ceph.sh" | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "palisade.metadata" (list . "lab-ceph") | nindent 2 }}
spec:
  serviceName: {{ $name }}-lab-ceph
  # Upgrading the driver must not take its Ceph down. Delete the pod to apply a change.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "palisade.selector" (list . "lab-ceph") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "palisade.selector" (list . "lab-ceph") | nindent 8 }}
    spec:
      nodeName: {{ quote $host.name }}
      hostNetwork: true
      tolerations: [{operator: Exists}]
      priorityClassName: {{ .Values.node.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- if .Values.rbac.openshift }}
      serviceAccountName: {{ $name }}-node
      {{- end }}
      automountServiceAccountToken: false
      containers:
        - name: ceph
          image: {{ $lab.image.repository }}:{{ $lab.image.tag | default "dev" }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [bash, /script/lab-ceph.sh]
          env:
            - {name: ADDRESS, value: {{ quote $host.address }}}
            - {name: POOLS, value: {{ list .Values.ceph.pool (include "palisade.statePool" .) | uniq | join " " | quote }}}
            - {name: SIZE, value: {{ quote $lab.size }}}
            - {name: DEVICE, value: {{ quote $lab.device }}}
          readinessProbe:
            exec: {command: [test, -e, /run/ceph/ready]}
            periodSeconds: 3
          securityContext: {privileged: {{ or (ne $lab.device "") .Values.node.selinux }}}
          resources: {{ toJson $lab.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: script, mountPath: /script}
            - {name: key, mountPath: /key}
            {{- if $lab.device }}
            - {name: dev, mountPath: /dev}
            {{- end }}
      volumes:
        - {name: data, hostPath: {path: {{ quote $lab.directory }}, type: DirectoryOrCreate}}
        - {name: script, configMap: {name: {{ $name }}-lab-script}}
        - {name: key, secret: {secretName: {{ include "palisade.secret" . }}}}
        {{- if $lab.device }}
        - {name: dev, hostPath: {path: /dev}}
        {{- end }}
{{- end }}
