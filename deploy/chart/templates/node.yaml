{{- $kubelet := clean .Values.node.kubeletDir }}
{{- $home := printf "%s/plugins/%s" $kubelet .Values.driverName -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "palisade.metadata" (list . "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "palisade.selector" (list . "node") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "palisade.selector" (list . "node") | nindent 8 }}
    spec:
      serviceAccountName: {{ include "palisade.name" . }}-node
      priorityClassName: {{ .Values.node.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.node.nodeSelector }}
      tolerations: {{ toJson .Values.node.tolerations }}
      # Mappings outlive this pod, so they cannot be in its network or PID namespace.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: palisade
          {{- include "palisade.image" . | nindent 10 }}
          args:
            - node
            - --node-id=$(NODE_NAME)
            - --endpoint=unix://{{ $home }}/csi.sock
            - --state-dir={{ $home }}/state
            - --registration-dir={{ $kubelet }}/plugins_registry
            - --host-cgroups=/host/cgroup
            # The brackets are for IPv6, and IPv4 may have them too.
            - --http-address=[$(NODE_ADDRESS)]:{{ .Values.node.httpPort }}
            - --mounter={{ .Values.node.mounter }}
            {{- /* An image of an earlier release does not know this flag, so the default is left out. */}}
            {{- if not (has (toString .Values.node.trimEvery) (list "7d" "<nil>")) }}
            - --trim-every={{ .Values.node.trimEvery }}
            {{- end }}
            - --domain-labels={{ join "," .Values.domainLabels }}
            {{- include "palisade.commonArgs" . | nindent 12 }}
            {{- range .Values.node.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # On the host's network this is the node's own address, where probes and Prometheus call.
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "palisade.cephEnv" (list . "node") | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ .Values.node.httpPort }}}
          {{- include "palisade.probes" . | nindent 10 }}
          securityContext: {privileged: true}
          resources: {{ toJson .Values.node.resources }}
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            - {name: cgroup, mountPath: /host/cgroup}
            {{- if .Values.node.modulesDir }}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- end }}
            {{- if .Values.node.selinux }}
            # mount(8) drops context= unless it sees /etc/selinux and a writable /sys/fs/selinux.
            # All of /sys is mounted, as a node without SELinux has no such folder.
            - {name: selinux, mountPath: /etc/selinux, readOnly: true}
            - {name: sys, mountPath: /sys}
            {{- end }}
            {{- include "palisade.cephMounts" (list . "node") | nindent 12 }}
      volumes:
        - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory}}
        - {name: dev, hostPath: {path: /dev}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup}}
        {{- with .Values.node.modulesDir }}
        - {name: modules, hostPath: {path: {{ quote . }}}}
        {{- end }}
        {{- if .Values.node.selinux }}
        - {name: selinux, hostPath: {path: /etc/selinux}}
        - {name: sys, hostPath: {path: /sys}}
        {{- end }}
        {{- include "palisade.cephVolumes" (list . "node") | nindent 8 }}
