VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
REPOSITORY ?= shardgate
IMAGE ?= $(REPOSITORY):$(VERSION)
PROFILE ?= release
DIST ?= dist
MINUTES ?= 30
SEED ?= 1
# How many tests run side by side. They often wait, so two cores are enough for four.
AT_ONCE ?= 4
# These stories count what is lost in a fraction of a second, so no others run beside them.
TIMED := busy::
TARGET := $(or $(CARGO_TARGET_DIR),target)
ENGINE ?= $(shell command -v buildah || command -v podman || echo docker)
BINS := --bin kubectl-shardgate --bin shardgate-plugin --bin shardgate-webhook
CLUSTER := tests/cluster/cluster
STORIES := cargo test --locked --workspace --test stories -- --ignored
SCRIPTS := .ci/run cli/src/smoke_test/look.sh manifests/render manifests/package tests/release tests/stored/record $(CLUSTER) $(wildcard tests/cluster/*.sh)

.PHONY: demo test bench soak fuzz lint tools image push manifests dist version
.NOTPARALLEL:

# Runs the example pods on a throwaway cluster with simulated devices.
demo: tools
	cargo build --locked --workspace --all-targets
	$(TARGET)/debug/demo

test: lint
	cargo test --locked --workspace -- --test-threads=$(AT_ONCE)
	$(CLUSTER) with "helm promtool gpustack-runtime" cargo test --locked --workspace --test blackbox -- --ignored
	$(CLUSTER) if-possible $(STORIES) $(TIMED)
ifdef SHARDGATE_NVIDIA_TOOLKIT
	$(CLUSTER) if-possible $(STORIES) --test-threads=$(AT_ONCE) --skip $(TIMED)
else
	$(CLUSTER) if-possible $(STORIES) --test-threads=$(AT_ONCE) --skip $(TIMED) --skip nvidia_toolkit::
	@$(CLUSTER) skipped "the story on NVIDIA's own runtime; set SHARDGATE_NVIDIA_TOOLKIT"
endif
	$(CLUSTER) with helm tests/release

# Measures release builds beside their yardsticks. BENCH picks a part: see `shardgate-bench --help`.
bench: tools
	cargo build --locked --workspace --release $(BINS) --bin shardgate-bench
	SHARDGATE_BINARIES=$(abspath $(TARGET))/release $(TARGET)/release/shardgate-bench $(BENCH)

# Long rounds of upgrades on a busy node, then pod churn under random faults. SEED picks another order of those.
soak: tools
	BUSY_UPGRADES=10 BUSY_FAULTS=5 BUSY_KILLS=20 BUSY_LOSSES=2 BUSY_LAG_MS=500 $(STORIES) --nocapture --test-threads=1 busy::
	SOAK_MINUTES=$(MINUTES) SOAK_SEED=$(SEED) $(STORIES) --nocapture churn::
	DYNAMIC_MINUTES=$$(($(MINUTES) / 3)) $(STORIES) --nocapture dynamic::faults::no_fault
	RESERVATION_PODS=200 RESERVATION_MINUTES=$$(($(MINUTES) / 3)) $(STORIES) --nocapture reservations::churn::no_fault
	AGREEMENT_PODS=200 SOAK_SEED=$(SEED) $(STORIES) --nocapture answers::agreement
	FLOOD_SCALE=100 FLOOD_SLOWDOWN=2 $(STORIES) --nocapture resilience::floods
	FLOOD_SCALE=1000 FLOOD_SLOWDOWN=2 $(STORIES) --nocapture resilience::floods
	RECOVERY_SECONDS=30 $(STORIES) --nocapture resilience::outages
	RESILIENCE_MINUTES=$(MINUTES) $(STORIES) --nocapture resilience::soak

# Needs cargo-fuzz. No target reaches unsafe code, so a stable compiler without sanitizers will do.
fuzz: $(patsubst fuzz/targets/%.rs,fuzz-%,$(wildcard fuzz/targets/*.rs))

fuzz-%:
	mkdir -p fuzz/corpus/$*
	cargo fuzz run --sanitizer none --features fuzzer $* fuzz/corpus/$* fuzz/seeds/$* -- -max_total_time=600 -timeout=10

lint: tools
	cargo fmt --all --check
	rustfmt --check --edition 2024 limits/preload/lib.rs
	cargo clippy --locked --workspace --all-targets --features shardgate-fuzz/targets -- -D warnings
	$(CLUSTER) with cargo-deny cargo-deny --locked check licenses bans sources
	$(CLUSTER) with shellcheck shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)
	$(CLUSTER) with helm helm lint --strict --quiet manifests/chart
	$(CLUSTER) with helm bash -c 'manifests/render | diff -u manifests/shardgate.yaml -'
	$(CLUSTER) with promtool promtool check rules manifests/chart/files/*.yaml
	$(CLUSTER) with promtool promtool test rules tests/alerts.yaml
	$(CLUSTER) with actionlint actionlint .github/workflows/ci.yaml

tools:
	$(CLUSTER) install

# Base images are arguments: make image BUILD_FLAGS='--build-arg BASE_IMAGE=...'
image:
	$(ENGINE) build $(BUILD_FLAGS) --tag $(IMAGE) .

push:
	$(ENGINE) push $(IMAGE)

manifests: tools
	UPDATE_SCHEMA=1 cargo test --locked --workspace --lib config::tests::
	$(CLUSTER) with helm bash -c 'manifests/render >manifests/shardgate.yaml'

# The files of a release, in dist/. REPOSITORY is where their manifests look for the image.
dist:
	cargo build --locked --workspace --profile $(PROFILE) $(BINS)
	cd $(TARGET)/$(PROFILE:dev=debug) && ./shardgate-plugin limits-library >libshardgate_limits.so
	$(CLUSTER) needing helm manifests/package $(TARGET)/$(PROFILE:dev=debug) $(DIST) $(VERSION) $(REPOSITORY)

version:
	@echo $(VERSION)
