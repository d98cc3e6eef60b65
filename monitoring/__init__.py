"""The source of the Grafana dashboards in the chart. `make dashboards` writes them."""
