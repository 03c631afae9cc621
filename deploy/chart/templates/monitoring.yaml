{{- $enabled := toString .Values.monitoring.enabled }}
{{- $monitored := or (eq $enabled "true") (and (eq $enabled "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1")) }}
{{- if $monitored }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "palisade.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: palisade
      app.kubernetes.io/instance: {{ .Release.Name }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [controller, node]}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "palisade.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- $dashboard := toString .Values.monitoring.dashboard }}
{{- if or (eq $dashboard "true") (and $monitored (ne $dashboard "false")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "palisade.metadata" (list . "dashboard") | nindent 2 }}
    {{- .Values.monitoring.dashboardLabels | default (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  palisade.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
