.PHONY: manifests test-packages

manifests: .venv/.dev tools
	$(BIN)/python -m harness.chart
