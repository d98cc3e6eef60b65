# conda-forge's Prometheus has no promtool. Unpacking Debian's package needs no root and installs no service.
# Newer releases have a promtool package; older ones keep it in prometheus.
tools: .tools/bin/promtool

.tools/bin/promtool:
	@mkdir -p $(@D) .tools/promtool
	@if command -v promtool >/dev/null; then \
		ln -sf "$$(command -v promtool)" $@; \
	elif command -v apt-get >/dev/null && (cd .tools/promtool \
			&& { apt-get -qq download promtool 2>/dev/null || apt-get -qq download prometheus; } && dpkg -x *.deb .) \
			&& test -x .tools/promtool/usr/bin/promtool; then \
		mv .tools/promtool/usr/bin/promtool $@; \
	else \
		echo "The tests of the alerts are left out. To enable them, put promtool on PATH (with apt: run apt-get update, then make tools)."; \
	fi
	@rm -rf .tools/promtool
