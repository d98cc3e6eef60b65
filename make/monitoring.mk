.PHONY: dashboards

dashboards: .venv/.dev
	$(BIN)/python -m monitoring
