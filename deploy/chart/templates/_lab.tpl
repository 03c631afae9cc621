{{/* The lab's node, as JSON. Its data is on that host, so a later install must choose the same one. */}}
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
{{- if not (and $name $address) }}
  {{- fail (printf "found no node %s with an IPv4 address for the lab Ceph: set lab.node and lab.address" ($name | default "without taints")) }}
{{- end }}
{{- dict "name" $name "address" $address | toJson }}
{{- end }}

{{/* What the pods that use the lab's data have in common. */}}
{{- define "palisade.labPod" -}}
nodeName: {{ (include "palisade.labHost" . | fromJson).name | quote }}
hostNetwork: true
tolerations: [{operator: Exists}]
priorityClassName: {{ .Values.node.priorityClassName | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- if .Values.rbac.openshift }}
serviceAccountName: {{ include "palisade.name" . }}-node
{{- end }}
automountServiceAccountToken: false
{{- end }}

{{- define "palisade.labImage" -}}
image: {{ .Values.lab.image.repository }}:{{ .Values.lab.image.tag | default "dev" }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "palisade.labPools" -}}
{{ list .Values.ceph.pool (include "palisade.statePool" .) | uniq | join " " }}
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
