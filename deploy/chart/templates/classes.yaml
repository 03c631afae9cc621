apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.driverName }}
spec:
  attachRequired: true
  podInfoOnMount: true
  fsGroupPolicy: File
  # If this is true, the kubelet relabels nothing and relies on the plugin to mount with the pod's label.
  seLinuxMount: {{ .Values.node.selinux }}
  {{- if include "palisade.labLocal" . }}
  storageCapacity: true
  {{- end }}
{{- $classes := .Values.storageClasses }}
{{- $default := ternary .Values.lab.enabled $classes.default (eq (toString $classes.default) "auto") }}
{{- range $name, $parameters := include "palisade.classes" . | fromJson }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ $name }}
  {{- if and $default (eq $name $classes.name) }}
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
{{- if include "palisade.snapshots" . }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .Values.snapshots.className }}
  {{- include "palisade.defaultSnapshotClass" (list . "snapshot" "VolumeSnapshotClass") }}
driver: {{ .Values.driverName }}
deletionPolicy: Delete
{{- end }}
{{- if include "palisade.groupSnapshots" . }}
---
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: {{ .Values.snapshots.className }}
  {{- include "palisade.defaultSnapshotClass" (list . "groupsnapshot" "VolumeGroupSnapshotClass") }}
driver: {{ .Values.driverName }}
deletionPolicy: Delete
{{- end }}
