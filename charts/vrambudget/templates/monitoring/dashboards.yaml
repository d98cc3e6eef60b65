{{- if and .Values.monitoring.dashboards.enabled (not .Values.cleanup) }}
{{- $values := .Values.monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "vrambudget.fullname" $ }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $values.namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) $values.labels (include "vrambudget.labels" $ | fromYaml) | toYaml | nindent 4 }}
data:
  # Grafana's sidecar puts every chart's files in one folder, so the name must be ours alone.
  vrambudget-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | toJson }}
{{- end }}
{{- end }}
