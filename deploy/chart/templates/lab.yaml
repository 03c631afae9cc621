{{- if .Values.lab.enabled }}
{{- $lab := .Values.lab }}
{{- $name := include "palisade.name" . }}
{{- $host := include "palisade.labHost" . | fromJson }}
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
      {{- include "palisade.labPod" . | nindent 6 }}
      containers:
        - name: ceph
          {{- include "palisade.labImage" . | nindent 10 }}
          command: [bash, /script/lab-ceph.sh]
          env:
            - {name: ADDRESS, value: {{ quote $host.address }}}
            - {name: POOLS, value: {{ include "palisade.labPools" . | quote }}}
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
        - {name: key, secret: {secretName: {{ $name }}-lab-key}}
        {{- if $lab.device }}
        - {name: dev, hostPath: {path: /dev}}
        {{- end }}
{{- end }}
