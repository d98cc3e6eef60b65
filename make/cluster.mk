.PHONY: manifests test-packages

manifests: .venv/.dev tools
	$(BIN)/python -m harness.chart

test-packages: .venv/.dev $(patsubst %,.tools/python-%/.done,3.11 3.14 newest)
	CI=1 $(BIN)/pytest tests/packages/test_packages.py tests/packages/matrix.py --timeout=1800 --verbose

.tools/python-%/.done:
	$(if $(CONDA),,$(error This needs micromamba, mamba or conda on PATH))
	$(CONDA) create -y -q -p $(abspath $(@D)) --override-channels -c conda-forge $(patsubst %=newest,%,python=$*)
	@touch $@
