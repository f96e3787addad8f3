# Each target does its own set-up, under .venv* and .cache. It needs only Python and pip.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup
OLDER_RELEASES := $(addprefix .cache/releases/,sglang-0.5.23 vllm-0.33.0 vllm-0.34.0)

.PHONY: demo test quick lint kernels frameworks clean
.SILENT: .venv/created .venv/installed .venv-sglang/installed .venv-vllm/installed .cache/hip
.SILENT: $(OLDER_RELEASES) .cache/releases/vllm-omni

demo: kernels
	$(BIN)/python -m examples.demo $(ARGS)

# Neither mypy nor pip fills two cores alone.
test: kernels
	$(MAKE) --no-print-directory -j2 lint frameworks .cache/hip
	$(PYTEST) $(ARGS)

quick: lint kernels
	$(PYTEST) -m 'not slow' $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find kernels -type f)

kernels: .venv/installed
	$(BIN)/python -m toolchain

frameworks: .venv-sglang/installed .venv-vllm/installed $(OLDER_RELEASES) .cache/releases/vllm-omni

clean:
	rm -rf .venv .venv-sglang .venv-vllm .cache backend/wavepair/code_objects

site_of = $$($(1) -c 'import site; print(site.getsitepackages()[0])')
torch_site = $$($(PYTHON) -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])')
# $(call borrow,VENV,FOLDER): VENV also sees the packages in FOLDER, after its own.
borrow = echo "import site; site.addsitedir('$(2)')" > "$(call site_of,$(1)/bin/python)/borrowed.pth"
# $(call install,VENV): pip, held to the torch that is already there.
install = $(1)/bin/python -m pip install --quiet \
	"torch==$$($(1)/bin/python -c 'import importlib.metadata as m; print(m.version("torch"))')"

# A ROCm or CUDA torch that PYTHON already has is used as it is.
.venv/created:
	echo "Setting up .venv"
	$(PYTHON) -m venv .venv
	if $(PYTHON) -c 'import torch' 2>/dev/null; then $(call borrow,.venv,$(torch_site)); \
	else $(BIN)/python -m pip install --quiet torch==2.13.0; fi
	$(BIN)/python -c 'import triton' 2>/dev/null || $(call install,.venv) triton==3.6.0
	touch $@

.venv/installed: .venv/created pyproject.toml
	echo "Installing wavepair and its tools"
	$(call install,.venv) -e '.[dev]'
	touch $@

# The frameworks' pins clash, so each gets a layer of its own over .venv, without its GPU packages.
.venv-sglang/installed: WHEEL := sglang==1.0.1
.venv-vllm/installed: WHEEL := vllm==0.35.0
.venv-%/installed: tests/plugins/requirements/%.txt | .venv/installed
	echo "Setting up .venv-$*"
	$(PYTHON) -m venv --clear --without-pip .venv-$*
	$(call borrow,.venv-$*,$(call site_of,$(BIN)/python))
	$(call install,.venv-$*) --no-compile --no-warn-conflicts -r $<
	.venv-$*/bin/python -m pip install --quiet --no-compile --no-deps $(WHEEL) torchvision==0.28.0
	touch $@

# An older release is only its own files, laid over that layer. Its large ones are GPU binaries.
.cache/releases/sglang-0.5.23: ALSO := orjson
$(OLDER_RELEASES): | .venv/installed
	echo "Setting up $@"
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@.partial \
		$(subst -,==,$(@F)) $(ALSO)
	find $@.partial -type f -size +2M -delete
	mv $@.partial $@

# It is laid over vLLM's layer too.
.cache/releases/vllm-omni: tests/plugins/requirements/vllm-omni.txt | .venv/installed
	echo "Setting up $@"
	rm -rf $@ $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@.partial -r $<
	mv $@.partial $@

# The real HIP runtime, for one test. Without micromamba that test skips.
.cache/hip:
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/$@ -c conda-forge hip-runtime-amd=6.3.3; fi
