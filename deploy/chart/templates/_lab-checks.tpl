{{/* Refuses values for the lab Ceph that contradict each other. */}}
{{- define "palisade.checkLabValues" -}}
{{- $lab := .Values.lab }}
{{- $names := list }}
{{- $addresses := list }}
{{- $devices := list }}
{{- range $lab.nodes }}
  {{- if has .name $names }}{{ fail (printf "lab.nodes has %s twice" .name) }}{{ end }}
  {{- if and .address (has .address $addresses) }}{{ fail (printf "lab.nodes has the address %s twice" .address) }}{{ end }}
  {{- if and .devices .size }}{{ fail (printf "in lab.nodes, %s has devices, and also a size, which is that of a file" .name) }}{{ end }}
  {{- $names = append $names .name }}
  {{- $addresses = append $addresses .address }}
  {{- $devices = concat $devices (.devices | default list) }}
{{- end }}
{{- range $value, $listed := dict "node" $names "address" $addresses "device" $devices }}
  {{- $given := get $lab $value }}
  {{- if and $lab.nodes $given (not (has $given $listed)) }}
    {{- fail (printf "lab.nodes takes the place of lab.%s, and lacks %s: add it there, or empty lab.%[1]s" $value $given) }}
  {{- end }}
{{- end }}
{{- if not (include "palisade.labStaying" . | fromJsonArray) }}
  {{- fail "every node of lab.nodes is retiring, so the data has nowhere to go: add another node" }}
{{- end }}
{{- if and $lab.local (not (has "kubernetes.io/hostname" .Values.domainLabels)) }}
  {{- fail "lab.local needs kubernetes.io/hostname among domainLabels" }}
{{- end }}
{{- end }}

{{/*
Refuses a change of the nodes that Ceph would not survive. It looks at the cluster, so "helm template" passes it. Such a
change then stops volumes until it is undone, and destroys nothing.
*/}}
{{- define "palisade.checkLabNodes" -}}
{{- $name := include "palisade.name" . }}
{{- $state := lookup "v1" "ConfigMap" .Release.Namespace (print $name "-lab-state") | dig "data" dict }}
{{- $summary := get $state "summary" | default "{}" | fromJson }}
{{- $record := print $name "-lab-state" }}
{{- if and (or .Values.lab.nodes .Release.IsUpgrade) (not $summary) }}
  {{- /* Release 0.1.0 recorded only its one node. */}}
  {{- with lookup "v1" "ConfigMap" .Release.Namespace (print $name "-lab-node") | dig "data" "node" "" }}
    {{- $summary = dict "members" (list .) "needed" (dict . "it has the only copy of the data") }}
    {{- $record = print $name "-lab-node" }}
  {{- end }}
{{- end }}
{{- $ifGone := printf "If that Ceph is gone for good, uninstall and run \"kubectl delete configmap -n %s %s\"." .Release.Namespace $record }}
{{- if and $summary.directory (ne ($summary.directory | default "") (clean .Values.lab.directory)) }}
  {{- fail (printf "nothing was changed: lab.directory is %s, and the lab Ceph's data is in %s.\n%s" .Values.lab.directory $summary.directory $ifGone) }}
{{- end }}
{{- $tolerated := include "palisade.labToleratedTaints" . | fromJsonArray }}
{{- range .Values.lab.tolerations }}{{ $tolerated = append $tolerated (.key | default "") }}{{ end }}
{{- $redundant := ge (include "palisade.labStaying" . | fromJsonArray | len) 3 }}
{{- $grows := and $redundant (not (lookup "policy/v1" "PodDisruptionBudget" .Release.Namespace (print $name "-lab-ceph"))) }}
{{- $known := list }}
{{- range $node := (lookup "v1" "Node" "" "").items }}
  {{- $known = append $known .metadata.name }}
  {{- /* From three nodes on, the pods go through the scheduler. */}}
  {{- range and $grows (hasKey ($summary.needed | default dict) .metadata.name) .spec.taints | default list }}
    {{- if and (eq .effect "NoSchedule") (not (has .key $tolerated)) (not (has "" $tolerated)) }}
      {{- fail (printf "nothing was changed: the lab Ceph needs %s, whose taint %s would keep its new pod away. Uncordon it, or add to lab.tolerations" $node.metadata.name .key) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $members := $summary.members | default list }}
{{- $dropped := $members }}
{{- range include "palisade.labNodes" . | fromJsonArray }}
  {{- if and $known (not .retire) (not (has .name $known)) (not (has .name $members)) }}
    {{- fail (printf "nothing was changed: the lab Ceph is to run on %s, which is not a node. There are: %s" .name (join ", " $known)) }}
  {{- end }}
  {{- $dropped = without $dropped .name }}
{{- end }}
{{- $why := "" }}
{{- if gt (len $dropped) 1 }}{{ $why = "Ceph can lose only one node at a time" }}{{ end }}
{{- range $dropped }}{{ $why = get ($summary.needed | default dict) . | default $why }}{{ end }}
{{- if $why }}
  {{- fail (join "\n" (list
    (printf "nothing was changed: this would take %s out of the lab Ceph, and %s." (join " and " $dropped) $why)
    "Keep each in lab.nodes, with \"retire: true\" if it is to go, until \"palisade ceph status\" says that it holds nothing."
    $ifGone)) }}
{{- end }}
{{- end }}
