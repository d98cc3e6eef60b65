{{- if and .Values.priorityQuota .Values.priorityClassName }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "vrambudget.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "vrambudget.labels" . | nindent 4 }}
spec:
  # The quota only has to exist.
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ quote .Values.priorityClassName }}]
{{- end }}
