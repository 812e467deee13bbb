DAEMONS := csi-plugin kvm-device-plugin plugin-watcher orphan-reaper pod-recovery

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PROFILE ?= release
BUILT := $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))

# What the lab puts on its node: `make install` of a debug build, unless LAB_PROFILE=release.
LAB_PROFILE ?= dev
export RELIGHT_LAB_STAGE := $(abspath $(CARGO_TARGET_DIR)/stage)

.PHONY: build install demo bench test lint unit e2e tools stage
.NOTPARALLEL:

build:
	$(CARGO) build --locked --profile $(PROFILE) --workspace $(if $(filter dev,$(PROFILE)),,--exclude relight-lab)

install: build
	set -e; for name in $(DAEMONS); do \
	  install -D -m 755 "$(BUILT)/$$name" "$(DESTDIR)/usr/bin/$$name"; \
	  install -D -m 644 "systemd/$$name.service" "$(DESTDIR)/usr/lib/systemd/system/$$name.service"; \
	  install -D -m 644 "docs/$$name.md" "$(DESTDIR)/usr/share/doc/relight-$$name/$$name.md"; \
	done
	install -m 644 pod-recovery/defaults.toml docs/migration.md "$(DESTDIR)/usr/share/doc/relight-pod-recovery/"

demo: tools stage
	$(CARGO) build --locked --workspace
	lab/lab session "$(CARGO_TARGET_DIR)/debug/demo"

# `make bench ONLY=word` runs the benchmarks with that word in their names.
bench: LAB_PROFILE = release
bench: tools stage
	$(CARGO) build --locked --workspace
	lab/lab session "$(CARGO_TARGET_DIR)/debug/bench" $(ONLY)

test: lint unit e2e

lint: tools
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --test e2e -- -D warnings
	shellcheck -ax lab/lab .ci/run
	lab/lab ruff check lab
	lab/lab ruff format --check lab

unit:
	$(CARGO) test --locked --workspace

# `make e2e ONLY=word` runs the tests with that word in their names.
e2e: tools stage
	lab/lab session $(CARGO) test --locked --workspace --test e2e -- $(ONLY)

tools:
	lab/lab tools

stage:
	rm -rf "$(RELIGHT_LAB_STAGE)"
	@$(MAKE) --no-print-directory --silent install PROFILE=$(LAB_PROFILE) DESTDIR="$(RELIGHT_LAB_STAGE)"
