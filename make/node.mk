.PHONY: test-node

# A missing program fails this target: skipping would look like a pass.
test-node: .venv/.dev tools
	CI=1 $(BIN)/pytest tests/node -m node --timeout=7200 --exitfirst --verbose --durations=0
