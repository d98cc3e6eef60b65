{{- if and (include "vrambudget.dra" .) (not .Values.cleanup) }}
{{- if not (.Capabilities.APIVersions.Has "resource.k8s.io/v1") }}
{{- fail "The dra mode needs the API resource.k8s.io/v1, which this cluster does not serve: use mode=device-plugin. With `helm template`, pass --api-versions resource.k8s.io/v1." }}
{{- end }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.vrambudget.io
  labels: {{- include "vrambudget.labels" . | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.vrambudget.io"
{{- end }}
