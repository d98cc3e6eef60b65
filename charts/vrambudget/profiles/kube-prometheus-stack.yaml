# For a cluster that runs kube-prometheus-stack. Combine it with your platform's profile.
monitoring:
  labels:
    # The name of the stack's Helm release (see `helm list -A`). The stack ignores monitors and rules without it.
    release: kube-prometheus-stack
  serviceMonitor:
    enabled: true
  rules:
    enabled: true
  dashboards:
    # The stack's Grafana loads ConfigMaps labelled grafana_dashboard: "1", which is the default here.
    enabled: true
