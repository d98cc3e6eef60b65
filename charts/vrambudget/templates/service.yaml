{{- if not .Values.cleanup }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "vrambudget.fullname" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "vrambudget.labels" . | nindent 4 }}
    app.kubernetes.io/component: agent
spec:
  # Each agent has its own node's figures, so there is nothing to balance. One that is not ready has the most to tell.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "vrambudget.selectorLabels" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ include "vrambudget.port" . }}
      targetPort: metrics
{{- end }}
