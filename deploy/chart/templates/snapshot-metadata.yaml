{{- if .Values.snapshotMetadata.enabled }}
{{- $options := .Values.snapshotMetadata }}
{{- if not (include "palisade.snapshots" .) }}
  {{- fail "snapshotMetadata.enabled needs snapshots: install the snapshot CRDs, or set snapshots.enabled=true" }}
{{- end }}
{{- if ne (empty $options.tlsSecret) (empty $options.caCert) }}
  {{- fail "set both of snapshotMetadata.tlsSecret and snapshotMetadata.caCert, or neither" }}
{{- end }}
{{- $host := printf "%s-snapshot-metadata.%s.svc" (include "palisade.name" .) .Release.Namespace }}
{{- $authority := b64enc $options.caCert }}
{{- if not $options.tlsSecret }}
  {{- $tls := lookup "v1" "Secret" .Release.Namespace (include "palisade.metadataSecret" .) | dig "data" dict }}
  {{- if not $tls }}
    {{- $ca := genCA "palisade" 3650 }}
    {{- $server := genSignedCert "palisade-snapshot-metadata" nil (list $host) 3650 $ca }}
    {{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $server.Cert) "tls.key" (b64enc $server.Key) }}
  {{- end }}
  {{- $authority = get $tls "ca.crt" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "palisade.metadata" (list . "snapshot-metadata") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $tls | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "palisade.metadata" (list . "snapshot-metadata") | nindent 2 }}
spec:
  selector:
    {{- include "palisade.selector" (list . "controller") | nindent 4 }}
  ports:
    - {name: grpc, port: 6443, targetPort: metadata}
---
apiVersion: cbt.storage.k8s.io/v1beta1
kind: SnapshotMetadataService
metadata:
  name: {{ .Values.driverName }}
spec:
  address: {{ $host }}:6443
  audience: {{ $host }}
  caCert: {{ $authority }}
{{- end }}
