# SPDX-License-Identifier: GPL-2.0
#
# One module, linked from several crates. RHCA_KUNIT=1 adds the KUnit suites.

# "make clean" runs without the configuration.
ifdef CONFIG_MODULES
$(foreach option,CONFIG_64BIT CONFIG_PCI CONFIG_RUST CONFIG_INFINIBAND_USER_ACCESS, \
	$(if $($(option)),,$(error ib_rhca needs a kernel with $(option))))
endif

# Outside the kernel's tree nothing reads the driver's Kconfig, so its dependencies are checked above.
CONFIG_INFINIBAND_RHCA ?= m
obj-$(CONFIG_INFINIBAND_RHCA) := ib_rhca.o

# "net" if the kernel has what Ethernet ports need. The crates then have cfg(ethernet).
rhca-net := $(and $(CONFIG_PAGE_POOL),$(CONFIG_NET_DEVLINK),net)

ib_rhca-y := $(patsubst %,rust/helpers/%.o,kext rdma trace $(rhca-net))
CFLAGS_rust/helpers/trace.o := -I$(src)/rust/helpers

# $(call crate,NAME,OBJECT,CRATES THAT IT USES)
define crate
ib_rhca-y += $2
object-$1 := $(obj)/$2
RUSTFLAGS_$2 := --crate-name $1 --emit=metadata=$(obj)/lib$1.rmeta -L $(obj) \
	$(addprefix --extern ,$3) $(if $(RHCA_KUNIT),--cfg kunit) $(if $(rhca-net),--cfg ethernet)
clean-files += lib$1.rmeta
$(obj)/$2: $$(foreach used,$3,$$(object-$$(used)))
$(obj)/$1.doc: private rustdoc-flags := --crate-name $1 $(addprefix --extern ,$3) \
	$(if $(rhca-net),--cfg ethernet)
$(obj)/$1.doc: $(src)/$(2:.o=.rs) $(obj)/$2 FORCE
	$$(call cmd,rustdoc)
endef

quiet_cmd_rustdoc = RUSTDOC $<
      cmd_rustdoc = OBJTREE=$(abspath $(objtree)) RUST_MODFILE=ib_rhca $(RUSTDOC) \
	$(filter-out --remap-path-%,$(rust_flags)) $(rustdoc-flags) \
	-Dwarnings -Arustdoc::private_intra_doc_links \
	-Zcrate-attr=no_std -Zcrate-attr='feature($(rust_allowed_features))' -Zunstable-options \
	$(addprefix --extern ,kernel pin_init zerocopy zerocopy_derive) --sysroot=/dev/null \
	-L $(obj) -L $(objtree)/rust --document-private-items --output $(RHCA_DOC) $<

# RHCA_DOC=DIR writes the crates' documentation there.
always-y := $(if $(RHCA_DOC),$(addsuffix .doc,prm kext rdma $(rhca-net) rhca_trace rhca_uapi ib_rhca))

$(eval $(call crate,kext_bindings,rust/bindings/kext.o,))
$(eval $(call crate,rdma_bindings,rust/bindings/rdma.o,))
$(eval $(call crate,prm,rust/prm/lib.o,))
$(eval $(call crate,kext,rust/kext/lib.o,kext_bindings))
ifneq ($(rhca-net),)
$(eval $(call crate,net_bindings,rust/bindings/net.o,))
$(eval $(call crate,net,rust/net/lib.o,net_bindings kext))
endif
$(eval $(call crate,rdma,rust/rdma/lib.o,rdma_bindings kext $(rhca-net)))
$(eval $(call crate,rhca_trace,rust/trace/lib.o,))
$(eval $(call crate,rhca_uapi,uapi/lib.o,rdma_bindings))
$(eval $(call crate,ib_rhca,drivers/infiniband/hw/rhca/rhca.o,prm kext rdma $(rhca-net) rhca_trace rhca_uapi))

# libclang does not know all of gcc's flags, so it gets only those that can
# change a declaration or a layout.
bindgen-target-x86 := x86_64-linux-gnu
bindgen-target-arm64 := aarch64-linux-gnu
bindgen-target-powerpc := powerpc64le-linux-gnu
bindgen-gcc-flags = -w $(addprefix --target=,$(bindgen-target-$(SRCARCH))) \
	-Wp,-MMD,$(depfile) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) \
	-include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -std=% -fms-% -fshort-wchar -funsigned-char -O%,$(_c_flags) $(modkern_cflags)) \
	$(basename_flags) $(modname_flags)
bindgen-flags = $(if $(CONFIG_CC_IS_GCC),$(bindgen-gcc-flags),$(filter-out $(CC_FLAGS_LTO),$(c_flags)))

quiet_cmd_bindgen = BINDGEN $@
      cmd_bindgen = $(BINDGEN) $< \
	$(shell grep -hEv '^$(pound)|^$$' $(addprefix $(src)/rust/bindings/,parameters $*.parameters)) \
	-o $@ -- $(bindgen-flags) -DMODULE -fno-builtin -D__BINDGEN__ && \
	sed -Ei 's/pub fn rust_helper_(\w*)/$(pound)[link_name = "rust_helper_\1"] pub fn \1/' $@

targets += $(patsubst %,rust/bindings/%_generated.rs,kext rdma net)
$(obj)/rust/bindings/%_generated.rs: $(src)/rust/helpers/%.c $(src)/rust/bindings/parameters \
		$(src)/rust/bindings/%.parameters FORCE
	$(call if_changed_dep,bindgen)

$(obj)/rust/bindings/kext.o: private export KEXT_BINDINGS := $(abspath $(obj))/rust/bindings/kext_generated.rs
$(obj)/rust/bindings/kext.o: $(obj)/rust/bindings/kext_generated.rs
$(obj)/rust/bindings/rdma.o: private export RDMA_BINDINGS := $(abspath $(obj))/rust/bindings/rdma_generated.rs
$(obj)/rust/bindings/rdma.o: $(obj)/rust/bindings/rdma_generated.rs
$(obj)/rust/bindings/net.o: private export NET_BINDINGS := $(abspath $(obj))/rust/bindings/net_generated.rs
$(obj)/rust/bindings/net.o: $(obj)/rust/bindings/net_generated.rs
