{{- $monitors := .Values.ceph.monitors }}
{{- $sources := len (compact (list $monitors .Values.ceph.configMap.name .Values.lab.enabled)) }}
{{- if ne $sources 1 }}
  {{- fail "say which Ceph to use: set exactly one of ceph.monitors, ceph.configMap.name and lab.enabled" }}
{{- end }}
{{- if .Values.lab.enabled }}
  {{- $monitors = list (include "palisade.labMonitor" .) | compact }}
{{- end }}
{{- if $monitors }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list . "cluster") | nindent 2 }}
data:
  config.json: |
    {{ list (dict "clusterID" .Values.ceph.clusterID "monitors" $monitors) | toJson }}
{{- end }}
