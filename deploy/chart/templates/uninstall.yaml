apiVersion: batch/v1
kind: Job
metadata:
  {{- include "palisade.metadata" (list . "pre-uninstall") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "palisade.name" . }}-controller
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext: {{ toJson .Values.controller.podSecurityContext }}
      containers:
        - name: palisade
          {{- include "palisade.image" . | nindent 10 }}
          args: [pre-uninstall, --driver-name={{ .Values.driverName }}]
          {{- include "palisade.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.sidecars.resources }}
