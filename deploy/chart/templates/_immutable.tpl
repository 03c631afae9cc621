{{/*
Checks that refuse an install or upgrade while Helm is still rendering, and so before it has changed anything.
They look at the cluster, so "helm template" passes them all.
*/}}

{{/* The values that volumes depend on, as JSON. */}}
{{- define "palisade.identity" -}}
{{- dict "driverName" .Values.driverName "instance" (.Values.instance | default "")
  "lab.enabled" (toString .Values.lab.enabled)
  "ceph.clusterID" .Values.ceph.clusterID "ceph.statePool" (include "palisade.statePool" .) | toJson }}
{{- end }}

{{/* The same values of the running node plugin, or else of an uninstalled release. Empty on a first install. */}}
{{- define "palisade.earlierIdentity" -}}
{{- $name := include "palisade.name" . }}
{{- $earlier := dict }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace (print $name "-node") }}
  {{- $variables := dict "PALISADE_DRIVER_NAME" "driverName"
    "PALISADE_CLUSTER_ID" "ceph.clusterID" "PALISADE_STATE_POOL" "ceph.statePool" }}
  {{- $plugin := first .spec.template.spec.containers }}
  {{- range $variable := $plugin.env }}
    {{- with get $variables $variable.name }}{{ $_ := set $earlier . $variable.value }}{{ end }}
  {{- end }}
  {{- range .spec.template.spec.volumes }}
    {{- if eq .name "credentials" }}
      {{- $labSecrets := list (print $name "-lab-key") (print $name "-lab-node-key") }}
      {{- $_ := set $earlier "lab.enabled" (has .secret.secretName $labSecrets | toString) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $earlier "instance" "" }}
  {{- /* The chart's own flags end with --log-format. What follows is node.extraArgs. */}}
  {{- $own := true }}
  {{- range $plugin.args }}
    {{- if hasPrefix "--log-format=" . }}{{ $own = false }}{{ end }}
    {{- if and $own (hasPrefix "--instance=" .) }}{{ $_ := set $earlier "instance" (trimPrefix "--instance=" .) }}{{ end }}
  {{- end }}
{{- else }}
  {{- $earlier = lookup "v1" "ConfigMap" .Release.Namespace (print $name "-identity") | dig "data" dict }}
  {{- /* After a trial on the lab Ceph, a real one under another clusterID is a new start: no id can be mistaken. */}}
  {{- $leavesLab := and (eq (get $earlier "lab.enabled") "true") (not .Values.lab.enabled) }}
  {{- if and $leavesLab (ne (get $earlier "ceph.clusterID") .Values.ceph.clusterID) }}{{ $earlier = dict }}{{ end }}
{{- end }}
{{- toJson $earlier }}
{{- end }}

{{/* Takes (list $ DRIVER), and names one of its PVs or snapshots, if it has any. */}}
{{- define "palisade.anyVolume" -}}
{{- $driver := last . }}
{{- $found := "" }}
{{- if (first .).Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1" }}
  {{- range (lookup "snapshot.storage.k8s.io/v1" "VolumeSnapshotContent" "" "").items }}
    {{- if eq .spec.driver $driver }}{{ $found = print "VolumeSnapshotContent " .metadata.name }}{{ end }}
  {{- end }}
{{- end }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
  {{- if eq (dig "spec" "csi" "driver" "" .) $driver }}{{ $found = print "PV " .metadata.name }}{{ end }}
{{- end }}
{{- $found }}
{{- end }}

{{/* Until there is a volume, a wrong value can still be corrected. */}}
{{- define "palisade.checkIdentity" -}}
{{- $earlier := include "palisade.earlierIdentity" . | fromJson }}
{{- $wanted := include "palisade.identity" . | fromJson }}
{{- $changes := list }}
{{- $remedies := list }}
{{- range $value, $was := $earlier }}
  {{- $now := get $wanted $value }}
  {{- /* It names the old pool, so that left among the values it allows no later move. */}}
  {{- $meant := and (eq $value "ceph.statePool") (eq $was ($.Values.ceph.moveStateFrom | default "")) }}
  {{- if and (ne $was $now) (not $meant) }}
    {{- $changes = append $changes (printf "%s from %q to %q" $value $was $now) }}
    {{- $flag := ternary "--set" "--set-string" (eq $value "lab.enabled") }}
    {{- $remedies = append $remedies (printf "%s %s=%s" $flag $value $was) }}
  {{- end }}
{{- end }}
{{- if $changes }}
  {{- with include "palisade.anyVolume" (list . $earlier.driverName) }}
    {{- fail (join "\n" (list
      (printf "nothing was changed: this would change %s, and volumes such as %s depend on that." (join " and " $changes) .)
      (printf "To keep what they have, add: %s" (join " " $remedies))
      "An empty ceph.statePool means ceph.pool. If an earlier upgrade failed halfway, run \"helm rollback\" first."
      "For a change on purpose, see \"Values that cannot change\" in docs/install.md.")) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Kubernetes would refuse these changes too, but only while Helm goes on to change the pods. */}}
{{- define "palisade.checkClasses" -}}
{{- $changed := list }}
{{- range $name, $parameters := include "palisade.classes" . | fromJson }}
  {{- with lookup "storage.k8s.io/v1" "StorageClass" "" $name }}
    {{- $wanted := list $.Values.driverName $.Values.storageClasses.reclaimPolicy $parameters }}
    {{- $ours := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) $.Release.Name }}
    {{- if and $ours (ne (toJson $wanted) (list .provisioner .reclaimPolicy .parameters | toJson)) }}
      {{- $changed = append $changed $name }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if $changed }}
  {{- fail (join "\n" (list
    "nothing was changed: Kubernetes cannot change the provisioner, parameters or reclaimPolicy of a StorageClass."
    (printf "Run \"kubectl delete storageclass %s\" and upgrade again." (join " " $changed))
    "Volumes that exist are not affected, and keep their pool and parameters.")) }}
{{- end }}
{{- end }}
