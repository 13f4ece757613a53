# SPDX-License-Identifier: GPL-2.0
# The commands that "make help" lists. Kbuild reads the file Kbuild, not this one.

.DEFAULT_GOAL := $(if $(KDIR),module,help)
.PHONY: help module run test test-quick soak kunit lint format clean distclean
.PHONY: stock-module programs

# The user's text reaches the scripts unexpanded, through the environment.
$(foreach name,KDIR ONLY SEED JOBS FILTER,$(eval override export $(name) := $$(value $(name))))

define HELP
make run          Boot a guest with modelled cards, and show the driver working
make test         Run all that CI runs
make test-quick   The same, without what needs the debug kernel
make soak         Run the long sweeps
                    ONLY=regex picks scenarios, LIST=1 names them,
                    SEED=n repeats a run, JOBS=n sets how many guests run at once
make kunit        Run the KUnit suites; FILTER=glob picks cases
make lint         Run rustfmt, Clippy and shellcheck
make format       Apply rustfmt
make KDIR=DIR     Build only ib_rhca.ko, against the kernel built in DIR
make clean        Remove the build
make distclean    Remove the cache too; RHCA_CACHE says where it is
scripts/vm        Boot a guest; see scripts/vm --help
endef

help:
	@: $(info $(HELP))

module:
	@module=$$(scripts/module "$$KDIR") && cp "$$module" ib_rhca.ko && echo "built ib_rhca.ko"

run:
	@scripts/env true
	@$(MAKE) --no-print-directory --jobs=2 stock-module programs
	@scripts/vm --card connectx3 --card connectx3 --sm -- bash -c "$$(cat scripts/lib/demo.sh)" </dev/null

# Each spends long stretches on one processor, so a first "make run" overlaps them.
# The kernel's steps wait for one another, so they go first.
stock-module:
	@scripts/env sh -ec 'kernel=$$(scripts/kernel stock); scripts/module "$$kernel"' >/dev/null
programs:
	@nice scripts/program vm --help >/dev/null

test test-quick soak kunit:
	@scripts/program scenarios $@ $${ONLY:+"--only=$$ONLY"} $${SEED:+"--seed=$$SEED"} \
		$${JOBS:+"--jobs=$$JOBS"} $${FILTER:+"--filter=$$FILTER"} $(if $(LIST),--list)

lint:
	@scripts/lint

format:
	@scripts/lint --format

clean:
	rm -rf build ib_rhca.ko

distclean: clean
	@scripts/clear-cache
