// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that rust/kext cannot call directly. This file
 * is also bindgen's input, so its includes decide what the bindings hold.
 */

#include <linux/crash_dump.h>
#include <linux/debugfs.h>
#include <linux/interrupt.h>
#include <linux/io.h>
#include <linux/kallsyms.h>
#include <linux/mm.h>
#include <linux/netdevice.h>
#include <linux/pci.h>
#include <linux/semaphore.h>
#include <linux/stacktrace.h>
#include <linux/suspend.h>

#include "prototypes.h"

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

struct workqueue_struct *rust_helper_alloc_reclaim_workqueue(const char *name)
{
	return alloc_ordered_workqueue("%s", WQ_MEM_RECLAIM, name);
}

void rust_helper_queue_long_work(struct workqueue_struct *own, struct delayed_work *work,
				 unsigned long delay)
{
	queue_delayed_work(own ?: system_dfl_long_wq, work, delay);
}

void rust_helper_sema_init(struct semaphore *semaphore, int count)
{
	sema_init(semaphore, count);
}

notrace unsigned long rust_helper_lock_saving_flags(spinlock_t *lock)
{
	unsigned long flags;

	spin_lock_irqsave(lock, flags);
	return flags;
}

notrace void rust_helper_unlock_restoring_flags(spinlock_t *lock, unsigned long flags)
{
	spin_unlock_irqrestore(lock, flags);
}

/* An RCU grace period waits for the test and the write together. */
notrace bool rust_helper_writeq_unless(u64 value, void __iomem *address, const bool *is_barred)
{
	bool writes;

	preempt_disable();
	writes = !READ_ONCE(*is_barred);
	if (likely(writes))
		writeq(value, address);
	preempt_enable();
	return writes;
}

void rust_helper_wait_for_irq_handler(unsigned int irq)
{
	synchronize_irq(irq);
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

struct dentry *rust_helper_debugfs_new_folder(const char *name)
{
	return debugfs_create_dir(name, NULL);
}

void rust_helper_debugfs_new_file(const char *name, umode_t mode,
				  struct dentry *folder, void *data,
				  const struct file_operations *operations)
{
	debugfs_create_file(name, mode, folder, data, operations);
}

void rust_helper_debugfs_remove_folder(struct dentry *folder)
{
	debugfs_remove(folder);
}

void rust_helper_dev_hold(struct net_device *dev)
{
	dev_hold(dev);
}

void rust_helper_dev_put(struct net_device *dev)
{
	dev_put(dev);
}

unsigned int rust_helper_netdev_read_mtu(const struct net_device *dev)
{
	return READ_ONCE(dev->mtu);
}

bool rust_helper_netdev_is_active(const struct net_device *dev)
{
	return netif_running(dev) && netif_carrier_ok(dev);
}

bool rust_helper_netdev_is_running(const struct net_device *dev)
{
	return netif_running(dev);
}

bool rust_helper_netdev_is_bonded(const struct net_device *dev)
{
	return netif_is_lag_port(dev);
}

void rust_helper_netdev_read_address(const struct net_device *dev, u8 *address)
{
	memcpy(address, dev->dev_addr, ETH_ALEN);
}
