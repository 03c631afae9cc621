{{- define "palisade.name" -}}
{{ ternary .Release.Name (printf "%s-palisade" .Release.Name) (contains "palisade" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "palisade.selector" -}}
app.kubernetes.io/name: palisade
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "palisade.metadata" -}}
name: {{ include "palisade.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "palisade.selector" . | nindent 2 }}
{{- end }}

{{- define "palisade.image" -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default "dev" }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "palisade.snapshots" -}}
{{- $enabled := toString .Values.snapshots.enabled }}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1")) }}true{{ end }}
{{- end }}

{{- define "palisade.groupSnapshots" -}}
{{- $enabled := toString .Values.snapshots.groups }}
{{- $served := .Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1" }}
{{- if and (include "palisade.snapshots" .) (or (eq $enabled "true") (and (eq $enabled "auto") $served)) }}true{{ end }}
{{- end }}

{{/*
Takes (list $ GROUP KIND), and gives the annotation that makes the chart's class of that kind the default.
Each driver has a default of its own, and with two, every snapshot that names no class fails.
*/}}
{{- define "palisade.defaultSnapshotClass" -}}
{{- $values := (first .).Values }}
{{- $annotation := printf "%s.storage.kubernetes.io/is-default-class" (index . 1) }}
{{- $version := printf "%s.storage.k8s.io/v1" (index . 1) }}
{{- $wanted := toString $values.snapshots.default }}
{{- if and (ne $wanted "true") ((first .).Capabilities.APIVersions.Has $version) }}
  {{- range (lookup $version (last .) "" "").items }}
    {{- $isDefault := eq (dig "metadata" "annotations" $annotation "" .) "true" }}
    {{- if and $isDefault (eq .driver $values.driverName) (ne .metadata.name $values.snapshots.className) }}
      {{- $wanted = "false" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if ne $wanted "false" }}
  annotations:
    {{ $annotation }}: "true"
{{- end }}
{{- end }}

{{- define "palisade.metadataSecret" -}}
{{ .Values.snapshotMetadata.tlsSecret | default (printf "%s-snapshot-metadata" (include "palisade.name" .)) }}
{{- end }}

{{- define "palisade.statePool" -}}
{{ .Values.ceph.statePool | default .Values.ceph.pool }}
{{- end }}

{{- define "palisade.filesystem" -}}
{{ .Values.ceph.filesystem | default (ternary "shared" "" .Values.lab.enabled) }}
{{- end }}

{{- define "palisade.commonArgs" -}}
- --kubernetes
- --driver-name={{ .Values.driverName }}
{{- with .Values.instance }}
- --instance={{ . }}
{{- end }}
- --log-level={{ .Values.log.level }}
- --log-format={{ .Values.log.format }}
{{- end }}

{{/* Rook has moved its cluster file between ConfigMaps, so the name of its first one stands for them all. */}}
{{- define "palisade.rook" -}}
{{ if eq .Values.ceph.configMap.name "rook-ceph-csi-config" }}true{{ end }}
{{- end }}

{{/* The parameters of the first class, as JSON. */}}
{{- define "palisade.classParameters" -}}
{{- $defaults := dict "clusterID" .Values.ceph.clusterID "pool" .Values.ceph.pool }}
{{- $given := .Values.storageClasses.parameters | default dict }}
{{- /* With fsName, pool would name a data pool of that filesystem. */}}
{{- if $given.fsName }}{{ $defaults = omit $defaults "pool" }}{{ end }}
{{- merge (dict) $given $defaults | toJson }}
{{- end }}

{{/* The value encryption as JSON. With --reuse-values it may be absent. */}}
{{- define "palisade.encryption" -}}
{{- $defaults := dict "className" "palisade-encrypted" "secret" "" "kmsID" "" "kms" dict }}
{{- merge (dict) (.Values.encryption | default dict) $defaults | toJson }}
{{- end }}

{{- define "palisade.kms" -}}
{{ with (include "palisade.encryption" . | fromJson).kms }}{{ toJson . }}{{ end }}
{{- end }}

{{/* What the encrypted class has beyond the first, as JSON. */}}
{{- define "palisade.encryptionParameters" -}}
{{- $encryption := include "palisade.encryption" . | fromJson }}
{{- $parameters := dict }}
{{- with $encryption.kmsID }}
  {{- if not (hasKey $encryption.kms .) }}{{ fail (printf "encryption.kmsID is %q, and encryption.kms has no such entry" .) }}{{ end }}
  {{- $parameters = dict "encrypted" "true" "encryptionKMSID" . }}
{{- end }}
{{- if $encryption.secret }}
  {{- $_ := set $parameters "encrypted" "true" }}
  {{- /* A publish stages the volume again after a fence or a crash, and then needs the key too. */}}
  {{- range list "stage" "publish" }}
    {{- $_ := set $parameters (printf "csi.storage.k8s.io/node-%s-secret-name" .) $encryption.secret }}
    {{- $_ := set $parameters (printf "csi.storage.k8s.io/node-%s-secret-namespace" .) $.Release.Namespace }}
  {{- end }}
{{- end }}
{{- toJson $parameters }}
{{- end }}

{{/* The parameters of each StorageClass by its name, as JSON. */}}
{{- define "palisade.classes" -}}
{{- $classes := dict }}
{{- if .Values.storageClasses.enabled }}
  {{- $parameters := include "palisade.classParameters" . | fromJson }}
  {{- $_ := set $classes .Values.storageClasses.name $parameters }}
  {{- with .Values.storageClasses.exclusiveName }}
    {{- $_ := set $classes . (merge (dict "exclusivity" "pod") $parameters) }}
  {{- end }}
  {{- with include "palisade.encryptionParameters" . | fromJson }}
    {{- $name := (include "palisade.encryption" $ | fromJson).className }}
    {{- if hasKey $classes $name }}{{ fail (printf "encryption.className is %q, the name of another class" $name) }}{{ end }}
    {{- $_ := set $classes $name (merge . $parameters) }}
  {{- end }}
  {{- if include "palisade.labLocal" . }}
    {{- $name := print .Values.storageClasses.name "-local" }}
    {{- if hasKey $classes $name }}{{ fail (printf "lab.local makes the class %s, which is the name of another" $name) }}{{ end }}
    {{- $common := omit $parameters "pool" "dataPool" "fsName" "topologyConstrainedPools" }}
    {{- $_ := set $classes $name (merge (dict "poolPrefix" "local-" "pinTo" "hostname") $common) }}
  {{- end }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{/* This and the next four take (list $ COMPONENT). */}}
{{- define "palisade.secret" -}}
{{- $values := (first .).Values }}
{{- $forNodes := eq (last .) "node" }}
{{- if $values.lab.enabled }}
  {{- print (include "palisade.name" (first .)) (ternary "-lab-node-key" "-lab-key" $forNodes) }}
{{- else }}
  {{- and $forNodes $values.ceph.nodeSecret | default $values.ceph.secret }}
{{- end }}
{{- end }}

{{- define "palisade.cephfsSecret" -}}
{{ get ((first .).Values.ceph.cephfsSecrets | default dict) (last .) }}
{{- end }}

{{/* In the environment, so that commands run with "kubectl exec" need no flags. */}}
{{- define "palisade.cephEnv" -}}
{{- $cephfsSecret := include "palisade.cephfsSecret" . }}
{{- with first . -}}
- {name: PALISADE_DRIVER_NAME, value: {{ quote .Values.driverName }}}
- {name: PALISADE_CLUSTER_FILE, value: /etc/palisade/cluster{{ if not (include "palisade.rook" .) }}/config.json{{ end }}}
- {name: PALISADE_CREDENTIALS_DIR, value: /etc/palisade/credentials}
- {name: PALISADE_CLUSTER_ID, value: {{ quote .Values.ceph.clusterID }}}
- {name: PALISADE_STATE_POOL, value: {{ include "palisade.statePool" . | quote }}}
{{- with include "palisade.filesystem" . }}
- {name: PALISADE_SHARED_FILESYSTEM, value: {{ quote . }}}
{{- end }}
{{- if .Values.lab.enabled }}
- {name: PALISADE_BUNDLED_CEPH, value: {{ .Release.Namespace }}/{{ include "palisade.name" . }}-lab-state}
{{- end }}
{{- if include "palisade.kms" . }}
- {name: PALISADE_KMS_FILE, value: /etc/palisade/kms/config.json}
{{- end }}
{{- end }}
{{- if $cephfsSecret }}
- {name: PALISADE_CEPHFS_CREDENTIALS_DIR, value: /etc/palisade/cephfs-credentials}
{{- end }}
{{- end }}

{{- define "palisade.cephMounts" -}}
- {name: cluster, mountPath: /etc/palisade/cluster, readOnly: true}
- {name: credentials, mountPath: /etc/palisade/credentials, readOnly: true}
{{- if include "palisade.cephfsSecret" . }}
- {name: cephfs-credentials, mountPath: /etc/palisade/cephfs-credentials, readOnly: true}
{{- end }}
{{- if include "palisade.kms" (first .) }}
- {name: kms, mountPath: /etc/palisade/kms, readOnly: true}
{{- end }}
{{- end }}

{{- define "palisade.cephVolumes" -}}
{{- $cephfsSecret := include "palisade.cephfsSecret" . }}
{{- with first . -}}
- name: cluster
  {{- if include "palisade.rook" . }}
  # The driver takes each cluster from the first of these files that lists it.
  projected:
    sources:
      # ceph-csi-operator's, from Rook 1.18.
      - configMap:
          name: ceph-csi-config
          optional: true
          items: [{key: config.json, path: 1-ceph-csi-config.json}]
      # Rook's own, which it deletes or leaves empty once it uses that operator.
      - configMap:
          name: rook-ceph-csi-config
          optional: true
          items: [{key: {{ .Values.ceph.configMap.key }}, path: 2-rook-ceph-csi-config.json}]
      # Every Rook has this one, also while it changes over. It lacks the entries of RADOS namespaces.
      - configMap:
          name: rook-ceph-mon-endpoints
          optional: true
          items: [{key: csi-cluster-config-json, path: 3-rook-ceph-mon-endpoints.json}]
  {{- else }}
  configMap:
    {{- with .Values.ceph.configMap.name }}
    name: {{ . }}
    items: [{key: {{ (first $).Values.ceph.configMap.key }}, path: config.json}]
    {{- else }}
    name: {{ include "palisade.name" . }}{{ if and .Values.lab.enabled (not (include "palisade.labMonitor" .)) }}-lab{{ end }}-cluster
    {{- end }}
  {{- end }}
- name: credentials
  secret:
    secretName: {{ include "palisade.secret" $ }}
{{- if include "palisade.kms" . }}
- {name: kms, configMap: {name: {{ include "palisade.name" . }}-kms}}
{{- end }}
{{- end }}
{{- with $cephfsSecret }}
- {name: cephfs-credentials, secret: {secretName: {{ quote . }}, optional: true}}
{{- end }}
{{- end }}

{{/* Liveness does not depend on Ceph: a restart would not bring it back. */}}
{{- define "palisade.probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 3
  timeoutSeconds: 5
{{- end }}

{{- define "palisade.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
