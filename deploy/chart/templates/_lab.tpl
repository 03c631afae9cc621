{{/* The one node of a lab with no lab.nodes, as JSON. Its data is on that host, so a later install must choose the same. */}}
{{- define "palisade.labHost" -}}
{{- $earlier := lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-lab-node" (include "palisade.name" .)) }}
{{- $name := .Values.lab.node | default (dig "data" "node" "" $earlier) }}
{{- $address := .Values.lab.address }}
{{- range (lookup "v1" "Node" "" "").items }}
  {{- if and (not $name) (not .spec.taints) }}{{ $name = .metadata.name }}{{ end }}
  {{- if eq $name .metadata.name }}
    {{- range .status.addresses }}
      {{- if and (not $address) (eq .type "InternalIP") (not (contains ":" .address)) }}{{ $address = .address }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not $name }}
  {{- fail "found no node without taints for the lab Ceph: set lab.nodes, or lab.node" }}
{{- end }}
{{- dict "name" $name "address" $address | toJson }}
{{- end }}

{{/*
The monitor's address, if the chart knows it. Otherwise the storage nodes write the driver's cluster file, which the pod
of release 0.1.0 would not.
*/}}
{{- define "palisade.labMonitor" -}}
{{- if not .Values.lab.nodes }}{{ with (include "palisade.labHost" . | fromJson).address }}{{ . }}:6789{{ end }}{{ end }}
{{- end }}

{{/* The storage nodes as their agents read them, as JSON. */}}
{{- define "palisade.labNodes" -}}
{{- $lab := .Values.lab }}
{{- $listed := $lab.nodes }}
{{- if not $listed }}
  {{- $listed = list (include "palisade.labHost" . | fromJson | merge (dict "devices" (list $lab.device | compact))) }}
{{- end }}
{{- $nodes := list }}
{{- range $listed }}
  {{- $workload := print (include "palisade.name" $) "-lab-ceph" }}
  {{- if $lab.nodes }}
    {{- $workload = print $workload "-" .name }}
    {{- /* A StatefulSet's name has no dots, and must leave room for a hash in a label of 63 characters. */}}
    {{- if or (contains "." $workload) (gt (len $workload) 52) }}
      {{- $workload = print ($workload | replace "." "-" | trunc 45 | trimSuffix "-") "-" (sha256sum .name | trunc 6) }}
    {{- end }}
  {{- end }}
  {{- $size := .size | default $lab.size }}
  {{- $gibibytes := mul (regexFind "[0-9]+" $size | int) (ternary 1024 1 (contains "T" $size)) }}
  {{- $nodes = append $nodes (dict "name" .name "pod" (print $workload "-0") "address" (.address | default "")
    "devices" (.devices | default list) "fileGiB" $gibibytes "retire" (.retire | default false)) }}
{{- end }}
{{- toJson $nodes }}
{{- end }}

{{/* The names of those that are not retiring, as JSON. */}}
{{- define "palisade.labStaying" -}}
{{- $names := list }}
{{- range include "palisade.labNodes" . | fromJsonArray }}
  {{- if not .retire }}{{ $names = append $names .name }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* The keys of the taints that keep no storage pod away, as JSON. That of a cordon is not among them. */}}
{{- define "palisade.labToleratedTaints" -}}
{{- $keys := list (print .Values.driverName "/failed") "node-role.kubernetes.io/control-plane" }}
{{- range list "not-ready" "unreachable" "disk-pressure" "memory-pressure" "pid-pressure" "network-unavailable" }}
  {{- $keys = append $keys (print "node.kubernetes.io/" .) }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{- define "palisade.labLocal" -}}
{{ if and .Values.lab.enabled .Values.lab.local }}true{{ end }}
{{- end }}

{{/* What the pods that use the lab's data have in common. */}}
{{- define "palisade.labPod" -}}
hostNetwork: true
priorityClassName: {{ .Values.node.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "palisade.labImage" -}}
image: {{ .Values.lab.image.repository }}:{{ .Values.lab.image.tag | default "dev" }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "palisade.labPools" -}}
{{ list .Values.ceph.pool (include "palisade.statePool" .) | uniq | toJson }}
{{- end }}

{{/*
Takes the controller's key, and gives the nodes' key, of the same type. It is made from hashes of the first, so it is the
same at every rendering, even with no cluster to look in, and it does not give the first away.
*/}}
{{- define "palisade.labNodeKey" -}}
{{- $digits := "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/" }}
{{- $isAES := hasPrefix "AQ" . }}
{{- ternary "AQAAAAAAAAAAABAA" "AgAAAAAAAAAAACAA" $isAES }}
{{- /* Helm cannot turn a hash into bytes, so each digit of the secret's base64 is picked by a hash of its own. */}}
{{- range until (ternary 21 42 $isAES) }}
  {{- $hash := printf "node %d %s" . $ | sha256sum }}
  {{- $pick := mod (print "0x" (trunc 2 $hash) | int) 64 | int }}
  {{- substr $pick (add1 $pick | int) $digits }}
{{- end }}
{{- ternary "A==" "A=" $isAES }}
{{- end }}
