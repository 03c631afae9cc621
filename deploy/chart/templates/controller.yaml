{{- $sidecars := dict
  "provisioner" (list "--timeout=150s" "--retry-interval-max=30s" "--default-fstype=ext4" "--extra-create-metadata")
  "attacher" (list "--timeout=60s" "--retry-interval-max=10s" "--default-fstype=ext4" "--worker-threads=100"
    "--leader-election-lease-duration=12s" "--leader-election-renew-deadline=9s")
  "resizer" (list "--timeout=150s" "--retry-interval-max=30s" "--handle-volume-inuse-error=false") }}
{{- if include "palisade.labLocal" . }}
  {{- $capacity := list "--enable-capacity" "--capacity-ownerref-level=2" "--capacity-poll-interval=15s" }}
  {{- $_ := set $sidecars "provisioner" (concat $sidecars.provisioner $capacity) }}
{{- end }}
{{- if include "palisade.snapshots" . }}
  {{- $groups := printf "--feature-gates=CSIVolumeGroupSnapshot=%s" (include "palisade.groupSnapshots" . | default "false") }}
  {{- $_ := set $sidecars "snapshotter" (list "--timeout=150s" "--retry-interval-max=30s" "--extra-create-metadata" $groups) }}
{{- end }}
{{- /* From these versions a sidecar can give up its lease when it stops, so that a drain need not wait for it to run out. */}}
{{- $releasesLease := dict "provisioner" ">=6.0.0" "attacher" ">=4.10.0" "resizer" ">=2.0.0" "snapshotter" ">=8.4.0" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "palisade.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  # No surge: with a replica on every node, an extra one would have nowhere to run.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "palisade.selector" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "palisade.selector" (list . "controller") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: palisade
    spec:
      serviceAccountName: {{ include "palisade.name" . }}-controller
      priorityClassName: {{ .Values.controller.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext: {{ toJson .Values.controller.podSecurityContext }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "palisade.selector" (list . "controller") | nindent 18 }}
      containers:
        - name: palisade
          {{- include "palisade.image" . | nindent 10 }}
          args:
            - controller
            - --endpoint=unix:///csi/csi.sock
            - --http-address=:{{ .Values.controller.httpPort }}
            - --pod={{ .Release.Namespace }}/$(POD_NAME)
            - --failover={{ .Values.failover.enabled }}
            {{- with .Values.failover.afterSeconds }}
            - --failover-after={{ . }}s
            {{- end }}
            {{- with include "palisade.filesystem" . }}
            - --shared-filesystem={{ . }}
            {{- end }}
            {{- include "palisade.commonArgs" . | nindent 12 }}
            {{- range .Values.controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- include "palisade.cephEnv" (list . "controller") | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ .Values.controller.httpPort }}}
          {{- include "palisade.probes" . | nindent 10 }}
          {{- include "palisade.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.controller.resources }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            {{- include "palisade.cephMounts" (list . "controller") | nindent 12 }}
        {{- range $name, $args := $sidecars }}
        - name: {{ $name }}
          image: {{ get $.Values.sidecars $name }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            {{- toYaml $args | nindent 12 }}
            {{- $version := get $.Values.sidecars $name | regexFind `:v\d+\.\d+\.\d+` | trimPrefix ":v" | default "0.0.0" }}
            {{- if semverCompare (get $releasesLease $name) $version }}
            - --feature-gates=ReleaseLeaderElectionOnExit=true
            {{- end }}
          {{- if has "--enable-capacity" $args }}
          env:
            - {name: NAMESPACE, value: {{ quote $.Release.Namespace }}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- end }}
          {{- include "palisade.unprivileged" $ | nindent 10 }}
          resources: {{ toJson $.Values.sidecars.resources }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- end }}
        {{- if .Values.snapshotMetadata.enabled }}
        - name: snapshot-metadata
          image: {{ .Values.sidecars.snapshotMetadata }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [--csi-address=/csi/csi.sock, --port=50051, --tls-cert=/tls/tls.crt, --tls-key=/tls/tls.key]
          ports:
            - {name: metadata, containerPort: 50051}
          {{- include "palisade.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.sidecars.resources }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
      volumes:
        - {name: socket, emptyDir: {}}
        {{- if .Values.snapshotMetadata.enabled }}
        - {name: tls, secret: {secretName: {{ include "palisade.metadataSecret" . }}}}
        {{- end }}
        {{- include "palisade.cephVolumes" (list . "controller") | nindent 8 }}
{{- if gt (int .Values.controller.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "palisade.metadata" (list . "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "palisade.selector" (list . "controller") | nindent 6 }}
{{- end }}
