PROGRAMS := relight clock-guard csi-plugin etcd-recovery kvm-device-plugin plugin-watcher orphan-reaper pod-recovery runtime-recovery

CARGO ?= cargo
CARGO_TARGET_DIR ?= target
PROFILE ?= release
BUILT = $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))

# What the lab puts on its node: `make install` of a debug build, unless LAB_PROFILE=release.
LAB_PROFILE ?= dev
export RELIGHT_LAB_STAGE := $(abspath $(CARGO_TARGET_DIR)/stage)

.PHONY: build install packages check-source reference demo bench fuzz upgrade-test crash-test crash-controls test test-build lint unit e2e tools stage
.NOTPARALLEL:

build:
	$(CARGO) build --locked --profile $(PROFILE) --workspace $(if $(filter dev,$(PROFILE)),,--exclude relight-lab)

install: build
	packaging/install "$(BUILT)" "$(DESTDIR)" $(PROGRAMS)

packages: PACKAGES = $(CARGO_TARGET_DIR)/packages
packages:
	rm -rf "$(PACKAGES)"
	@$(MAKE) --no-print-directory install DESTDIR="$(PACKAGES)/root"
	packaging/build binary "$(PACKAGES)/root" "$(PACKAGES)"
	rm -r "$(PACKAGES)/root"
	packaging/build source "$(PACKAGES)"

# The two ways to build that start from nothing. They take too long for `make test`.
check-source:
	packaging/check-source

reference: PROFILE = dev
reference: build
	"$(BUILT)/relight-generate" reference >docs/reference.md
	"$(BUILT)/relight-generate" troubleshooting >docs/troubleshooting.md

# On a fresh host the lab and Relight take minutes each to build, so this runs the second argument beside the first.
# The first (`$$!`) is only a head start. If it fails, whatever needs its work tries again and fails.
with_head_start = $(1) & trap 'kill $$! 2>/dev/null' EXIT; trap 'exit 130' INT TERM; \
  $(MAKE) --no-print-directory $(2) && { wait $$! || true; }
build_machine = LAB_IN_MEMORY=1 LAB_NODE=machine LAB_CONTAINERD=2 lab/lab session lab/lab

demo:
	+@$(call with_head_start,$(build_machine) tools,stage)
	$(CARGO) build --locked --workspace
	lab/lab session "$(CARGO_TARGET_DIR)/debug/demo"

# `make bench ONLY=word` runs the benchmarks with that word in their names.
bench: LAB_PROFILE = release
bench: tools stage
	$(CARGO) build --locked --workspace
	lab/lab session "$(CARGO_TARGET_DIR)/debug/bench" $(ONLY)

# `make fuzz ONLY=word` runs the parsers with that word in their names. It needs cargo-fuzz and g++.
SECONDS_EACH ?= 120
fuzz:
	fuzz/run $(SECONDS_EACH) $(ONLY)

# It builds the commit FROM too, which takes too long for `make test`.
FROM ?= e3d8144
upgrade-test: OLD = $(abspath $(CARGO_TARGET_DIR))/upgrade-from-$(FROM)
upgrade-test: tools stage
	mkdir -p "$(OLD)"
	git archive "$(FROM)" | tar -x -C "$(OLD)"
	$(MAKE) -C "$(OLD)" install PROFILE=dev CARGO_TARGET_DIR=target DESTDIR=root
	FAST=1 "$(OLD)/packaging/build" binary "$(OLD)/root" "$(OLD)/packages"
	LAB_IN_MEMORY=1 lab/lab session "$(CARGO_TARGET_DIR)/debug/upgrade-test" "$(OLD)"

# ROUNDS, SEED and the other variables are in docs/crash-test.md.
crash-test crash-controls: LAB_PROFILE = release
crash-test crash-controls: tools stage
	$(CARGO) build --locked --workspace
	lab/lab session "$(CARGO_TARGET_DIR)/debug/crash-test" $(if $(filter crash-test,$@),run,controls $(ONLY))

# The first end-to-end tests run on the machine, which uses one processor. The linters and the unit tests get the other.
# Whatever has failed is printed last.
test: SHELL = bash
test:
	+@$(call with_head_start,$(build_machine) all-tools,stage test-build)
	@$(MAKE) --no-print-directory tools
	+@lab/lab aside $(MAKE) --no-print-directory lint unit >"$(CARGO_TARGET_DIR)/lint-and-unit.log" 2>&1 & \
	  trap 'kill $$! 2>/dev/null' EXIT; trap 'exit 130' INT TERM; set -o pipefail; \
	  $(run_e2e) | tee "$(CARGO_TARGET_DIR)/e2e.log"; e2e=$$?; \
	  wait $$!; others=$$?; cat "$(CARGO_TARGET_DIR)/lint-and-unit.log"; \
	  test $$e2e = 0 || { echo "The end-to-end tests have failed:"; tail -n 40 "$(CARGO_TARGET_DIR)/e2e.log"; }; test $$e2e$$others = 00

test-build:
	$(CARGO) test --locked --workspace --no-run --test e2e

# Clippy has a folder of its own, as cargo locks it and the tests would wait.
clippy = $(CARGO) clippy --target-dir "$(CARGO_TARGET_DIR)/clippy" --locked --workspace

# `--all-targets` leaves out the end-to-end tests, even beside `--test e2e`.
# cargo-deny runs offline, and reads the crates of every platform, so those are fetched first.
lint: tools
	$(CARGO) fmt --all --check
	rustfmt --check --edition 2024 fuzz/src/main.rs
	$(clippy) --all-targets -- -D warnings
	$(clippy) --test e2e -- -D warnings
	shellcheck -ax lab/lab lab/machine/usr/local/lib/lab-init .ci/run packaging/install packaging/build packaging/check-source packaging/deb/p* \
	  relight/fixtures/fake-program fuzz/run
	$(CARGO) fetch --locked
	lab/lab cargo-deny --frozen check --hide-inclusion-graph licenses bans
	lab/lab ruff check lab
	lab/lab ruff format --check lab

unit:
	$(CARGO) test --locked --workspace

# `make e2e ONLY="word word"` runs the tests with one of those in their names. A test that cannot run here
# fails, unless `SKIP="word word"` leaves it out.
e2e: tools stage
	$(run_e2e)
run_e2e = LAB_IN_MEMORY=1 lab/lab session $(CARGO) test --locked --workspace --test e2e -- "$(ONLY)" $(addprefix --skip=,$(SKIP))

tools:
	lab/lab test-tools

stage:
	rm -rf "$(RELIGHT_LAB_STAGE)"
	@$(MAKE) --no-print-directory --silent install PROFILE=$(LAB_PROFILE) DESTDIR="$(RELIGHT_LAB_STAGE)"
