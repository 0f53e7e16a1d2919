IMAGE ?= shardgate:0.1.0
ENGINE ?= $(shell command -v buildah || command -v podman || echo docker)
CLUSTER := tests/cluster/cluster
BLACKBOX := cargo test --locked --workspace --test blackbox --
SCRIPTS := .ci/run manifests/render $(CLUSTER) $(wildcard tests/cluster/*.sh)

.PHONY: demo test lint tools image manifests
.NOTPARALLEL:

# Runs the example pods on a throwaway cluster with simulated cards.
demo: tools
	cargo build --locked --workspace --all-targets
	"$${CARGO_TARGET_DIR:-target}/debug/demo"

test: lint
	cargo test --locked --workspace
	$(CLUSTER) with gpustack-runtime $(BLACKBOX) --ignored reader::
	$(CLUSTER) if-possible $(BLACKBOX) --ignored --test-threads=1 cluster::

lint: tools
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(CLUSTER) with shellcheck shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)
	$(CLUSTER) with helm helm lint --strict --quiet manifests/chart
	$(CLUSTER) with helm bash -c 'manifests/render | diff -u manifests/shardgate.yaml -'

tools:
	$(CLUSTER) install

# Base images are arguments: make image BUILD_FLAGS='--build-arg BASE_IMAGE=...'
image:
	$(ENGINE) build $(BUILD_FLAGS) --tag $(IMAGE) .

manifests: tools
	$(CLUSTER) with helm bash -c 'manifests/render >manifests/shardgate.yaml'
