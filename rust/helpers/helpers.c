// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that Rust cannot call directly. This file is also
 * bindgen's input, so its includes decide what the bindings hold.
 */

#include <linux/crash_dump.h>
#include <linux/kallsyms.h>
#include <linux/mm.h>
#include <linux/pci.h>
#include <linux/semaphore.h>
#include <linux/stacktrace.h>
#include <linux/suspend.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_verbs.h>
#include <rdma/mlx4-abi.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mthca-abi.h>
#include <rdma/uverbs_ioctl.h>

#include "trace.h"

/* Only Rust calls these, so they have no prototypes. */
__diag_ignore_all("-Wmissing-prototypes", "called from Rust");
__diag_ignore_all("-Wmissing-declarations", "called from Rust");

unsigned long rust_helper_totalram_pages(void)
{
	return totalram_pages();
}

unsigned int rust_helper_num_online_cpus(void)
{
	return num_online_cpus();
}

unsigned int rust_helper_cache_line_size(void)
{
	return cache_line_size();
}

bool rust_helper_is_kdump_kernel(void)
{
	return is_kdump_kernel();
}

void rust_helper_init_delayed_work(struct delayed_work *work, work_func_t func,
				   struct lock_class_key *key)
{
	INIT_DELAYED_WORK(work, func);
	__INIT_WORK_KEY(&work->work, func, 0, key);
}

void rust_helper_queue_long_work(struct delayed_work *work, unsigned long delay)
{
	queue_delayed_work(system_dfl_long_wq, work, delay);
}

void rust_helper_sema_init(struct semaphore *semaphore, int count)
{
	sema_init(semaphore, count);
}

int rust_helper_add_pm_notifier(struct notifier_block *block)
{
	return register_pm_notifier(block);
}

void rust_helper_remove_pm_notifier(struct notifier_block *block)
{
	unregister_pm_notifier(block);
}

int rust_helper_notifier_from_errno(int error)
{
	return notifier_from_errno(error);
}

void rust_helper_sync_for_sleep(void)
{
	ksys_sync_helper();
}

size_t rust_helper_symbol_size(void)
{
	return KSYM_SYMBOL_LEN;
}

void rust_helper_symbol_name(char *buffer, unsigned long address)
{
	sprint_symbol_no_offset(buffer, address);
}

size_t rust_helper_save_task_stack(struct task_struct *task,
				   unsigned long *store, size_t size)
{
#ifdef CONFIG_STACKTRACE
	return stack_trace_save_tsk(task, store, size, 0);
#else
	return 0;
#endif
}

/* Allows one message a second on average, from all callers together. */
bool rust_helper_log_ratelimit(void)
{
	static DEFINE_RATELIMIT_STATE(state, 10 * HZ, 10);

	return __ratelimit(&state);
}

struct pci_dev *rust_helper_pci_upstream_bridge(struct pci_dev *dev)
{
	return pci_upstream_bridge(dev);
}

bool rust_helper_pci_has_siblings(struct pci_dev *dev)
{
	return dev->multifunction || PCI_FUNC(dev->devfn);
}

struct ib_device *rust_helper_ib_alloc_device(size_t size, struct net *net)
{
	return _ib_alloc_device(size, net ?: &init_net);
}

/* Takes a reference to the device's namespace, unless that is being deleted. */
struct net *rust_helper_ib_device_get_net(struct ib_device *device)
{
	guard(rcu)();
	return maybe_get_net(read_pnet_rcu(&device->coredev.rdma_net));
}

void rust_helper_put_net(struct net *net)
{
	put_net(net);
}

/* The core holds this lock throughout a move to another namespace. */
bool rust_helper_ib_device_is_moving(struct ib_device *device)
{
	return mutex_is_locked(&device->unregistration_lock);
}

bool rust_helper_udata_has_attribute(struct ib_udata *udata, u16 id)
{
	return uverbs_attr_is_valid(rdma_udata_to_uverbs_attr_bundle(udata), id);
}

struct ib_ucontext *rust_helper_rdma_udata_to_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct ib_umem *rust_helper_ib_umem_get_va(struct ib_device *device,
					   unsigned long addr, size_t size,
					   int access)
{
	return ib_umem_get_va(device, addr, size, access);
}

size_t rust_helper_ib_umem_num_dma_blocks(struct ib_umem *umem,
					  unsigned long pgsz)
{
	return ib_umem_num_dma_blocks(umem, pgsz);
}

u64 rust_helper_ib_umem_start_dma_addr(struct ib_umem *umem)
{
	return ib_umem_start_dma_addr(umem);
}

/* Gives the DMA range of an entry, and the next entry. */
struct scatterlist *rust_helper_sg_dma_step(struct scatterlist *sg, u64 *start,
					    u64 *end)
{
	*start = sg_dma_address(sg);
	*end = *start + sg_dma_len(sg);
	return sg_next(sg);
}

int rust_helper_rdma_user_mmap_page(struct ib_ucontext *context,
				    struct vm_area_struct *vma,
				    unsigned long pfn, bool write_combine)
{
	pgprot_t prot = write_combine ? pgprot_writecombine(vma->vm_page_prot) :
					pgprot_noncached(vma->vm_page_prot);

	return rdma_user_mmap_io(context, vma, pfn, PAGE_SIZE, prot, NULL);
}

struct ib_udata *rust_helper_uverbs_bundle_udata(struct uverbs_attr_bundle *attrs)
{
	return attrs ? &attrs->driver_udata : NULL;
}

bool rust_helper_tracing_commands(void)
{
	return trace_rhca_command_post_enabled() ||
	       trace_rhca_command_done_enabled();
}

bool rust_helper_tracing_events(void)
{
	return trace_rhca_event_enabled();
}

void rust_helper_trace_command_post(const struct device *dev, const char *opcode,
				    u16 token, u32 modifier)
{
	trace_rhca_command_post(dev, opcode, token, modifier);
}

void rust_helper_trace_command_done(const struct device *dev, const char *opcode,
				    u16 token, const char *status, u64 ns)
{
	trace_rhca_command_done(dev, opcode, token, status, ns);
}

void rust_helper_trace_event(const struct device *dev, u32 eqn, const char *type,
			     u8 subtype, u32 number)
{
	trace_rhca_event(dev, eqn, type, subtype, number);
}
