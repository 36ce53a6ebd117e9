PYTHON ?= python3
PIP_INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check --upgrade

Z3 = z3-solver==5.4.1.0
CUDA = nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
	nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-cuda-nvdisasm==13.2.86
# What the Python tests and the linters need: about 5 GB, so the other targets do without.
TOOLS = torch==2.11.0 transformers==5.17.0 pytest==9.2.0 pytest-xdist==3.9.0 maturin==1.16.0 ruff==0.17.8 mypy==2.5.0 \
	onnx==1.23.1 onnxruntime==1.30.0 expecttest==0.3.0
EXTRAS = ray==2.61.0 playwright==1.66.1
PACKAGES ?= target/python/packages
# Named after the list, so that a change of TOOLS installs them anew.
TOOLS_STAMP = $(PACKAGES)/tools-$(firstword $(shell echo '$(TOOLS)' | cksum))
WITH_TOOLS = PATH=$(abspath $(PACKAGES))/bin:"$$PATH" PYTHONPATH=$(abspath $(PACKAGES))
WITH_WHEEL = $(WITH_TOOLS):$(abspath target/python/installed):$(abspath .deps)$(EXTRA_PATH)

# Builds the wheel with the given Cargo profile, and installs it where WITH_WHEEL finds it.
define install_wheel
rm -rf target/python/wheel target/python/installed
$(WITH_TOOLS) maturin build --profile $(1) --interpreter $(PYTHON) --out target/python/wheel
$(PIP_INSTALL) --no-deps --target target/python/installed target/python/wheel/*.whl
endef

.PHONY: setup tools demo test test-long test-python test-extras test-distributed train race opinfo snapshots pruning fit lint

# Z3, NVRTC, nvcc and nvdisasm from their makers' wheels. None of them needs a GPU.
setup: .deps/nvidia/cu13/bin/nvdisasm

.deps/nvidia/cu13/bin/nvdisasm:
	rm -rf .deps.partial
	$(PIP_INSTALL) --target .deps.partial $(Z3) $(CUDA)
	rm -rf .deps && mv .deps.partial .deps

demo: setup
	cargo run --release -- examples/rmsnorm_linear.json -o out/rmsnorm_linear

test: setup
	cargo test --workspace

# The same with many more random graphs.
test-long: setup
	SUPEROPT_TEST_GRAPHS=300 cargo test --workspace

tools: $(TOOLS_STAMP)

$(TOOLS_STAMP):
	rm -rf $(PACKAGES).partial
	$(PIP_INSTALL) --no-compile --target $(PACKAGES).partial $(TOOLS)
	rm -rf $(PACKAGES) && mv $(PACKAGES).partial $(PACKAGES)
	touch $@

# Tests the wheel as installed. A debug build shares most of its work with `make test`.
test-python: setup tools
	$(call install_wheel,dev)
	$(WITH_WHEEL) $(PYTHON) -m pytest $(PYTEST_OPTIONS)

# Sweeps over a two-node Ray cluster, and the pages in the `chromium` on the PATH, or else in Playwright's own.
test-extras:
	$(PIP_INSTALL) --no-compile --target target/python/extras $(EXTRAS)
	$(MAKE) test-python EXTRA_PATH=:$(abspath target/python/extras) PYTEST_OPTIONS="-k 'test_sweep or test_pages'"

# DDP and FSDP2 in two processes, in the emulator.
test-distributed: setup tools
	$(call install_wheel,dev)
	$(WITH_WHEEL) $(PYTHON) python/tests/two_ranks.py

# A small GPT's loss beside eager PyTorch's. Needs a GPU, or TRAIN_OPTIONS="--device emulator --size tiny".
train: setup tools
	$(call install_wheel,release)
	$(WITH_WHEEL) $(PYTHON) bench/train_gpt.py $(TRAIN_OPTIONS)

# The programs of bench/programs, models aside, beside torch.compile. Needs a GPU, or RACE_OPTIONS=--small.
race: setup tools
	$(call install_wheel,release)
	$(WITH_WHEEL) TORCHINDUCTOR_COMPILE_THREADS=1 $(PYTHON) bench/yardstick/race.py \
		$(filter-out %/models.py %/specialists.py,$(wildcard bench/programs/*.py)) --fallback --peers compile $(RACE_OPTIONS)

# PyTorch's own operator samples through the back end.
opinfo: setup tools
	$(call install_wheel,dev)
	$(WITH_WHEEL) $(PYTHON) bench/opinfo.py --jobs 2

# Accepts what the search now makes of the small graphs in search/tests. Read the diff before committing it.
snapshots: setup
	INSTA_UPDATE=always cargo test --workspace --test it snapshots::

# The tables of docs/pruning.md.
pruning: setup
	cargo build
	$(PYTHON) bench/pruning.py target/debug/superopt out/pruning

# The cost model's constants.
fit: setup
	cargo run -p superopt-bench -- fit bench/recordings/paper-h200.json bench/recordings/tuning/*.json \
		--write search/src/cost/rates.rs

lint: setup tools
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	$(WITH_TOOLS) ruff check
	$(WITH_TOOLS) ruff format --check
	$(WITH_TOOLS) $(PYTHON) -m mypy
