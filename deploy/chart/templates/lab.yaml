{{- if .Values.lab.enabled }}
{{- include "palisade.checkLabValues" . }}
{{- include "palisade.checkLabNodes" . }}
{{- $lab := .Values.lab }}
{{- $name := include "palisade.name" . }}
{{- $nodes := include "palisade.labNodes" . | fromJsonArray }}
{{- $redundant := ge (include "palisade.labStaying" . | fromJsonArray | len) 3 }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list . "lab-spec") | nindent 2 }}
data:
  spec.json: |
    {{- dict "clusterID" .Values.ceph.clusterID "pools" (include "palisade.labPools" . | fromJsonArray) "nodes" $nodes
      "directory" (clean $lab.directory) "local" ($lab.local | default false) "keyType" ($lab.keyType | default "aes") | toPrettyJson | nindent 4 }}
{{- if not $lab.nodes }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list . "lab-node") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  node: {{ (first $nodes).name | quote }}
{{- /* The pod of release 0.1.0 needs its script for as long as it may restart. */}}
{{- range lookup "v1" "Pod" .Release.Namespace (first $nodes).pod | dig "spec" "volumes" list }}
{{- with and (eq .name "script") (lookup "v1" "ConfigMap" $.Release.Namespace (print $name "-lab-script")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list $ "lab-script") | nindent 2 }}
data: {{ toJson .data }}
{{- end }}
{{- end }}
{{- end }}
{{- range $nodes }}
{{- $workload := trimSuffix "-0" .pod }}
{{- /* A listed node keeps its access to disks, so that it can add one, or empty one that is no longer listed. */}}
{{- $usesDisks := or $lab.nodes .devices | empty | not }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $workload }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "palisade.selector" (list $ "lab-ceph") | nindent 4 }}
spec:
  serviceName: {{ $name }}-lab-ceph
  # The agents replace the pods, one at a time and only when Ceph can spare one.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "palisade.selector" (list $ "lab-ceph") | nindent 6 }}
      {{- if $lab.nodes }}
      palisade.rbd.csi/storage-node: {{ $workload }}
      {{- end }}
  template:
    metadata:
      labels:
        {{- include "palisade.selector" (list $ "lab-ceph") | nindent 8 }}
        {{- if $lab.nodes }}
        palisade.rbd.csi/storage-node: {{ $workload }}
        {{- end }}
    spec:
      {{- include "palisade.labPod" $ | nindent 6 }}
      serviceAccountName: {{ $name }}-lab-ceph
      terminationGracePeriodSeconds: 60
      {{- if $redundant }}
      # Through the scheduler, so that a drained node stays empty, and keeps the budget, until it is uncordoned.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchFields: [{key: metadata.name, operator: In, values: [{{ quote .name }}]}]
      tolerations:
        - {operator: Exists, effect: NoExecute}
        {{- range include "palisade.labToleratedTaints" $ | fromJsonArray }}
        - {operator: Exists, key: {{ . }}}
        {{- end }}
        {{- range $lab.tolerations }}
        - {{ toJson . }}
        {{- end }}
      {{- else }}
      nodeName: {{ quote .name }}
      tolerations: [{operator: Exists}]
      {{- end }}
      containers:
        - name: ceph
          {{- include "palisade.labImage" $ | nindent 10 }}
          command: [palisade-ceph]
          env:
            - {name: RELEASE, value: {{ quote $name }}}
            - {name: DIRECTORY, value: {{ clean $lab.directory | quote }}}
            {{- range $variable, $field := dict "NODE_NAME" "spec.nodeName" "NODE_ADDRESS" "status.hostIP"
              "POD_NAME" "metadata.name" "POD_NAMESPACE" "metadata.namespace" "POD_UID" "metadata.uid" }}
            - {name: {{ $variable }}, valueFrom: {fieldRef: {fieldPath: {{ $field }}}}}
            {{- end }}
          readinessProbe:
            exec: {command: [test, -e, /run/ceph/ready]}
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 1
          securityContext: {privileged: {{ or $usesDisks $.Values.node.selinux | default false }}}
          resources: {{ toJson $lab.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if $usesDisks }}
            - {name: dev, mountPath: /dev}
            {{- end }}
      volumes:
        - {name: data, hostPath: {path: {{ quote $lab.directory }}, type: DirectoryOrCreate}}
        {{- if $usesDisks }}
        - {name: dev, hostPath: {path: /dev}}
        {{- end }}
{{- end }}
{{- if $redundant }}
---
# A pod is ready only while Ceph can spare a node, or while another's pod already counts as missing.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "palisade.metadata" (list . "lab-ceph") | nindent 2 }}
spec:
  minAvailable: {{ sub (len $nodes) 1 }}
  selector:
    matchLabels:
      {{- include "palisade.selector" (list . "lab-ceph") | nindent 6 }}
{{- end }}
{{- end }}
