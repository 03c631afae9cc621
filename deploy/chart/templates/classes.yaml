apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
spec:
  attachRequired: true
  podInfoOnMount: true
  fsGroupPolicy: File
  seLinuxMount: true
{{- $classes := .Values.storageClasses }}
{{- $default := ternary .Values.lab.enabled $classes.default (eq (toString $classes.default) "auto") }}
{{- if $classes.enabled }}
{{- range compact (list $classes.name $classes.exclusiveName) }}
{{- $parameters := merge (dict) $classes.parameters (dict "clusterID" $.Values.ceph.clusterID "pool" $.Values.ceph.pool) }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ . }}
  {{- if eq . $classes.exclusiveName }}
    {{- $_ := set $parameters "exclusivity" "pod" }}
  {{- else if $default }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: {{ $.Values.driverName }}
parameters:
  {{- toYaml $parameters | nindent 2 }}
reclaimPolicy: {{ $classes.reclaimPolicy }}
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
{{- end }}
{{- end }}
{{- if include "palisade.snapshots" . }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .Values.snapshots.className }}
driver: {{ .Values.driverName }}
deletionPolicy: Delete
{{- end }}
{{- if include "palisade.groupSnapshots" . }}
---
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: {{ .Values.snapshots.className }}
driver: {{ .Values.driverName }}
deletionPolicy: Delete
{{- end }}
