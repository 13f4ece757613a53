# SPDX-License-Identifier: GPL-2.0
# The commands that "make help" lists. Kbuild reads the file Kbuild, not this one.

.DEFAULT_GOAL := $(if $(KDIR),module,help)
.PHONY: help module run test test-quick soak kunit bench lint format clean distclean
.PHONY: install uninstall deb test-deb doc rust-analyzer stock-module programs

# The user's text reaches the scripts unexpanded, through the environment.
$(foreach name,KDIR KERNEL_SRC DESTDIR ONLY SEED JOBS FILTER BUDGET,$(eval override export $(name) := $$(value $(name))))

define HELP
make run          Boot a guest with modelled cards, and show the driver working
make test         Run what CI runs: the core tests, and a sample of the rest
make test-quick   The same, without what needs the debug kernel
make soak         Run all the rest; BUDGET=minutes stops then, and goes on next time
                    ONLY=regex picks scenarios, LIST=1 names them,
                    SEED=n repeats a run, JOBS=n sets how many guests run at once
make kunit        Run the KUnit suites; FILTER=glob picks cases
make bench        Measure the Rust driver against the C drivers; ONLY=regex too
make lint         Run rustfmt, Clippy, shellcheck and ruff
make format       Apply rustfmt
make doc          Build the manual and the crates' documentation in build/doc
make rust-analyzer  Write rust-project.json, for editors
make module       Build only ib_rhca.ko, for the guests' stock kernel
make KDIR=DIR     The same, against the kernel built in DIR; ARCH=arm64 cross-builds
make install      Install it for the running kernel, or for KDIR=DIR
make uninstall    Remove that again
make deb          Build the Debian packages rhca-dkms, rhca-check, hcasim and hcalab in build/deb
make test-deb     Install the packages in a clean Debian, and use them
make clean        Remove the build
make distclean    Remove the cache too; RHCA_CACHE says where it is
scripts/vm        Boot a guest; see scripts/vm --help
KERNEL_SRC=DIR|TARBALL builds the guests' kernels from that source, with no Debian kernel.
endef

help:
	@: $(info $(HELP))

module: $(if $(KDIR),,stock-module)
	@[ -z "$$KDIR" ] || { module=$$(scripts/module "$$KDIR") && cp "$$module" ib_rhca.ko && echo "built ib_rhca.ko"; }

install uninstall:
	@scripts/install $@

deb doc rust-analyzer:
	@scripts/env scripts/$@

test-deb: deb
	@tests/package/job
	@tests/package/run

run:
	@scripts/env true
	@$(MAKE) --no-print-directory --jobs=2 stock-module programs
	@scripts/vm --card connectx3 --card connectx3 --sm -- bash -c "$$(cat scripts/lib/demo.sh)" </dev/null

# Each spends long stretches on one processor, so a first "make run" overlaps them.
# The kernel's steps wait for one another, so they go first.
stock-module:
	@scripts/env sh -ec 'kernel=$$(scripts/kernel $(if $(filter arm64,$(ARCH)),arm64,stock)); scripts/module "$$kernel"' >/dev/null
programs:
	@nice scripts/program vm --help >/dev/null

test test-quick soak kunit bench:
	@scripts/program scenarios $@ $${ONLY:+"--only=$$ONLY"} $${SEED:+"--seed=$$SEED"} \
		$${JOBS:+"--jobs=$$JOBS"} $${FILTER:+"--filter=$$FILTER"} \
		$${BUDGET:+"--budget=$$BUDGET"} $(if $(LIST),--list)

lint:
	@scripts/lint

format:
	@scripts/lint --format

clean:
	rm -rf build ib_rhca.ko rust-project.json

distclean: clean
	@scripts/clear-cache
