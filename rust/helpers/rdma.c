// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that rust/rdma cannot call directly. This file
 * is also bindgen's input, so its includes decide what the bindings hold.
 */

#include <linux/mm.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_pack.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_verbs.h>
#include <rdma/mlx4-abi.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mthca-abi.h>
#include <rdma/uverbs_ioctl.h>

#include "prototypes.h"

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

enum ib_mtu rust_helper_iboe_get_mtu(int mtu)
{
	return iboe_get_mtu(mtu);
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
				    unsigned long pfn, bool write_combine,
				    struct rdma_user_mmap_entry *entry)
{
	pgprot_t prot = write_combine ? pgprot_writecombine(vma->vm_page_prot) :
					pgprot_noncached(vma->vm_page_prot);

	return rdma_user_mmap_io(context, vma, pfn, PAGE_SIZE, prot, entry);
}

struct ib_udata *rust_helper_uverbs_bundle_udata(struct uverbs_attr_bundle *attrs)
{
	return attrs ? &attrs->driver_udata : NULL;
}
