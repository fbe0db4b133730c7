PYTHON ?= python3
PORT ?= 8000
# Relative, so that a checkout may lie under a path with spaces.
RUN := PYTHONPATH=_ext .venv/bin/python -m
PIP := .venv/bin/python -m pip install --quiet --disable-pip-version-check

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help build serve chapter lab pdf test test-site seeds planted links bench clean

help: ## List these commands
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-10s %s\n", $$1, $$2}'

build: .venv/book.ok ## Run the chapters and write the site to _build/html
	@$(RUN) bookbuild.build

serve: build ## Build, then serve the site on this machine (PORT=8000)
	@$(RUN) http.server $(PORT) --bind 127.0.0.1 --directory _build/html

chapter: .venv/book.ok ## Run one chapter and print its output: make chapter NAME=kaiming
	@test -n "$(NAME)" || { echo "Name a chapter: make chapter NAME=kaiming" >&2; exit 1; }
	@$(RUN) bookbuild.run $(NAME)

lab: .venv/lab.ok ## Open the chapters as notebooks in JupyterLab
	@export PATH="$$PWD/.venv/bin:$$PATH" && sh .binder/postBuild && \
	  jupyter lab --LabApp.default_url=/lab/tree/chapters $(LAB_FLAGS)

pdf: ## Write the book for print to _build/latex/weight-initialization.pdf
	@command -v xelatex >/dev/null && command -v latexmk >/dev/null || { \
	  echo "make pdf needs XeLaTeX and latexmk. On Debian or Ubuntu: sudo apt-get install" \
	    $$(cat .ci/tex-packages.txt) "(on macOS: MacTeX)" >&2; exit 1; }
	@$(MAKE) --no-print-directory .venv/book.ok >/dev/null
	@$(RUN) bookbuild.build --builder latex --all
	@$(RUN) bookbuild.pdf

test: .venv/test.ok ## Run ruff, mypy, pytest and the strict build
	@$(RUN) ruff check .
	@$(RUN) ruff format --check --quiet .
	@$(RUN) bookbuild.lint
	@$(RUN) mypy
	@$(RUN) pytest -q
	@$(RUN) pytest -q tests/accelerator
	@$(RUN) bookbuild.build --all

test-site: .venv/test.ok .venv/lab.ok build ## Test the site, notebooks and JupyterLab in Chromium
	@$(RUN) pytest -q tests/site

seeds: .venv/book.ok ## Run the chapters on other draws: make seeds SEEDS="1 2" [NAME=kaiming]
	@$(RUN) bookbuild.run $(NAME) --seeds $(SEEDS)

planted: .venv/book.ok ## Plant errors in the chapters and see each caught [NAME=kaiming]
	@$(RUN) bookbuild.planted $(NAME)

links: .venv/book.ok ## Check the links to other sites (needs the network)
	@$(RUN) bookbuild.build --builder linkcheck --all

bench: .venv/test.ok .venv/bench.ok ## Time the build, the chapters and initlab [NAME=build]
	@$(RUN) benchmarks $(NAME)

clean: ## Delete everything built, cached outputs included; keep .venv
	rm -rf _build dist

# Each .ok file is written last, and "installing" marks an install under way. An
# interrupted pip can leave a package half unpacked, so then we start afresh.
.venv/book.ok: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("The book needs Python 3.11 or later, not %d.%d. Choose one with: make build PYTHON=python3.11" % sys.version_info[:2])'
	@if [ ! -f $@ ] || [ -f .venv/installing ]; then rm -f $@; $(PYTHON) -m venv --clear .venv; fi
	$(install)

.venv/test.ok: requirements-test.txt .venv/book.ok
	$(install)

.venv/bench.ok: benchmarks/requirements.txt .venv/book.ok
	$(install)

.venv/lab.ok: requirements-lab.txt .venv/book.ok
	$(install)

define install
@echo "Installing $< into .venv" >&2
@touch .venv/installing
@$(PIP) -r $<
@rm .venv/installing && touch $@
endef

ifneq ($(wildcard .venv/installing),)
.PHONY: .venv/book.ok
endif
