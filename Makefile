PYTHON ?= python3
PYTHON_310 ?= python3.10
# What pip gets for the torch that RKNN's toolkit imports. PyPI's build brings several GB of CUDA.
RKNN_TORCH ?= torch
BIN := .venv/bin
# quantkit looks for each vendor's environment here.
TOOLS := $(HOME)/.cache/quantkit

.PHONY: demo test test-oldest lint docs bench ablation arm ncnn rknn qnn openvino paddle paddle-lite verisilicon

demo: .venv/runtime
	$(BIN)/quantkit calibrate --dataset datasets.txt

# Many tests start the command. Compiling first keeps that quick where Python may not write bytecode.
test: .venv/dev
	$(BIN)/python -m compileall -q quantkit
	$(BIN)/pytest --numprocesses=auto --dist=worksteal

# ARGS are further options of pytest.
test-oldest: .venv/oldest/ready
	.venv/oldest/bin/python -m compileall -q quantkit
	.venv/oldest/bin/pytest --numprocesses=auto --dist=worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict quantkit
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/python docs/tools/reference.py
	$(BIN)/mkdocs build --strict

# Without the test corpus: make bench IMAGES=photos/. ARGS are further options of speed.py.
bench: .venv/benchmarks .venv/peers/ready
	$(BIN)/python benchmarks/speed.py --peers .venv/peers/bin/python \
		$(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

ablation: .venv/benchmarks
	$(BIN)/python benchmarks/ablation.py

# Needs Debian 12 with qemu-user. ARGS are further options of on_arm.py.
arm: .venv/dev .venv/benchmarks $(TOOLS)/arm/ready
	QUANTKIT_ARM=$(TOOLS)/arm $(BIN)/python benchmarks/on_arm.py $(ARGS)

$(TOOLS)/arm/ready: | .venv/runtime
	sh benchmarks/arm_setup.sh $(TOOLS)/arm $(BIN)/pip
	touch $@

# pnnx asks for torch, which the program inside it does not need.
ncnn:
	$(PYTHON) -m venv $(TOOLS)/ncnn
	$(TOOLS)/ncnn/bin/pip install --quiet ncnn
	$(TOOLS)/ncnn/bin/pip install --quiet --no-deps pnnx

# The version is pinned, since the check of the scales reads an undocumented table.
rknn:
	$(PYTHON) -m venv $(TOOLS)/rknn
	$(TOOLS)/rknn/bin/pip install --quiet $(RKNN_TORCH)
	$(TOOLS)/rknn/bin/pip install --quiet 'protobuf>=4.21.6,<=4.25.4' 'numpy<=1.26.4' \
		'onnx>=1.16.1,<=1.18.0' onnxruntime psutil ruamel.yaml scipy tqdm \
		opencv-python-headless fast-histogram 'setuptools<81'
	$(TOOLS)/rknn/bin/pip install --quiet --no-deps rknn-toolkit2==2.5.0

qnn:
	$(PYTHON) -m venv $(TOOLS)/qnn
	$(TOOLS)/qnn/bin/pip install --quiet onnxruntime-qnn

# --no-deps leaves out openvino-telemetry, which reports each import to Intel.
openvino:
	$(PYTHON) -m venv $(TOOLS)/openvino
	$(TOOLS)/openvino/bin/pip install --quiet --no-deps openvino numpy

paddle:
	$(PYTHON) -m venv $(TOOLS)/paddle
	$(TOOLS)/paddle/bin/pip install --quiet paddle2onnx==2.1.0 paddlepaddle==3.3.1 setuptools packaging

paddle-lite:
	$(PYTHON_310) -m venv $(TOOLS)/paddle-lite
	$(TOOLS)/paddle-lite/bin/pip install --quiet paddlepaddle==2.6.2 paddlelite==2.13rc0 x2paddle \
		'onnx<1.17' 'numpy<2' setuptools six requests

# Only the NPU's driver and simulator are taken from the wheel. In later versions, the driver does
# not fit the library TIM-VX.
verisilicon: .venv/runtime
	mkdir -p $(TOOLS)/verisilicon
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --only-binary :all: \
		--python-version 3.10 --target $(TOOLS)/verisilicon/wheel acuitylite==6.42.0
	tar --extract --no-same-owner --strip-components=1 --directory $(TOOLS)/verisilicon \
		--file $(TOOLS)/verisilicon/wheel/acuitylib/vsi_sdk.tar.gz
	rm -r $(TOOLS)/verisilicon/wheel

.venv/runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps pnnx
	touch $@

# The oldest Python, and the oldest version of each package, that pyproject.toml allows.
.venv/oldest/ready: pyproject.toml
	$(PYTHON_310) -m venv --clear .venv/oldest
	.venv/oldest/bin/pip install --quiet uv
	.venv/oldest/bin/uv pip install --quiet --python .venv/oldest --resolution lowest-direct \
		--editable '.[test]'
	.venv/oldest/bin/pip install --quiet --no-deps pnnx
	touch $@

.venv/benchmarks: .venv/runtime
	$(BIN)/pip install --quiet --editable '.[benchmarks,ncnn]'
	touch $@

.venv/peers/ready: .venv/runtime
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet aimet-onnx nncf onnxruntime pillow tomli transformers
	touch $@
