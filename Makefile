PYTHON ?= python3
PIP_INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check --upgrade

Z3 = z3-solver==5.4.1.0
CUDA = nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 \
	nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96
LINTERS = ruff==0.17.8 mypy==2.5.0

.PHONY: setup demo test lint

# Z3, NVRTC and nvcc from their makers' wheels. None of them needs a GPU.
setup: .deps/nvidia/cu13/bin/nvcc

.deps/nvidia/cu13/bin/nvcc:
	rm -rf .deps.partial
	$(PIP_INSTALL) --target .deps.partial $(Z3) $(CUDA)
	rm -rf .deps && mv .deps.partial .deps

demo: setup
	cargo run --release -- examples/rmsnorm_linear.json -o out/rmsnorm_linear

test: setup
	cargo test --workspace

target/linters/bin/ruff:
	$(PIP_INSTALL) --target target/linters $(LINTERS)

lint: setup target/linters/bin/ruff
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	target/linters/bin/ruff check
	PYTHONPATH=target/linters $(PYTHON) -m mypy
