// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that rust/net cannot call directly. This file
 * is also bindgen's input, so its includes decide what the bindings hold.
 */

#include <linux/etherdevice.h>
#include <linux/ethtool.h>
#include <linux/if_vlan.h>
#include <linux/net_tstamp.h>
#include <linux/netdevice.h>
#include <linux/ptp_clock_kernel.h>
#include <linux/tcp.h>
#include <net/dcbnl.h>
#include <net/devlink.h>
#include <net/page_pool/helpers.h>

#include "prototypes.h"

/* What bindgen cannot work out, or might get wrong. */
enum {
	RUST_NET_PRIV_OFFSET = offsetof(struct net_device, priv),
	RUST_NET_NAPI_SIZE = sizeof(struct napi_struct),
	RUST_NET_CACHE_LINE = SMP_CACHE_BYTES,
	RUST_NET_COALESCE_PARAMS = ETHTOOL_COALESCE_USECS | ETHTOOL_COALESCE_MAX_FRAMES |
				   ETHTOOL_COALESCE_PKT_RATE_RX_USECS,
};

/* What a driver needs to know of a frame to send. See tx.rs. */
struct rust_net_frame {
	const u8 *head;
	u32 head_len;
	u32 len;
	u32 header_len;
	u32 wire_bytes;
	u16 mss;
	u16 segments;
	u16 vlan_tag;
	u8 fragments;
	bool has_vlan_tag;
	bool needs_checksum;
	bool wants_timestamp;
};

struct rust_net_piece {
	dma_addr_t address;
	u32 len;
};

/* A piece of a pool's page, which can take @len bytes. See rx.rs. */
struct rust_net_buffer {
	struct page *page;
	u32 offset;
	u32 len;
	u32 truesize;
};

/* What a card has said of a received frame. See rx.rs. */
struct rust_net_offloads {
	u64 timestamp;
	u32 hash;
	enum pkt_hash_types hash_type;
	u16 vlan_protocol;
	u16 vlan_tag;
	bool checksum_ok;
};

void rust_helper_set_netdev_devlink_port(struct net_device *dev, struct devlink_port *port)
{
	SET_NETDEV_DEVLINK_PORT(dev, port);
}

void rust_helper_netdev_filter_unicast(struct net_device *dev)
{
	dev->priv_flags |= IFF_UNICAST_FLT;
}

void rust_helper_eth_hw_addr_set(struct net_device *dev, const u8 *address)
{
	eth_hw_addr_set(dev, address);
}

void rust_helper_eth_random_addr(u8 *address)
{
	eth_random_addr(address);
}

bool rust_helper_netif_carrier_ok(const struct net_device *dev)
{
	return netif_carrier_ok(dev);
}

netdev_features_t rust_helper_skb_features(struct sk_buff *skb, netdev_features_t features,
					   unsigned int max_header)
{
	if (skb_is_gso(skb) && (features & NETIF_F_GSO_MASK) &&
	    (!skb_is_gso_tcp(skb) || skb_tcp_all_headers(skb) > min(max_header, skb_headlen(skb))))
		features &= ~NETIF_F_GSO_MASK;
	return vlan_features_check(skb, features);
}

/* The queue of a frame, or -1 if the caller does not hold that queue's lock. */
int rust_helper_skb_locked_queue(const struct sk_buff *skb, struct net_device *dev)
{
	u16 index = skb_get_queue_mapping(skb);

	if (index >= dev->num_tx_queues ||
	    !netif_tx_owned(netdev_get_tx_queue(dev, index), raw_smp_processor_id()))
		return -1;
	return index;
}

/* Returns false if the headers of a GSO frame do not lie in its head. */
bool rust_helper_skb_describe(const struct sk_buff *skb, struct rust_net_frame *frame)
{
	const struct skb_shared_info *shared = skb_shinfo(skb);

	frame->head = skb->data;
	frame->head_len = skb_headlen(skb);
	frame->len = skb->len;
	frame->fragments = shared->nr_frags;
	frame->vlan_tag = skb_vlan_tag_get(skb);
	frame->has_vlan_tag = skb_vlan_tag_present(skb);
	frame->needs_checksum = skb->ip_summed == CHECKSUM_PARTIAL;
	frame->wants_timestamp = shared->tx_flags & SKBTX_HW_TSTAMP;
	frame->mss = shared->gso_size;
	frame->header_len = frame->mss ? skb_tcp_all_headers(skb) : 0;
	frame->segments = frame->mss ? max_t(u16, shared->gso_segs, 1) : 1;
	frame->wire_bytes = max_t(u32, frame->len + (frame->segments - 1) * frame->header_len, ETH_ZLEN);
	return frame->header_len <= frame->head_len;
}

void rust_helper_unmap_pieces(struct device *dev, const struct rust_net_piece *pieces,
			      unsigned int count)
{
	for (; count; count--, pieces++)
		dma_unmap_page(dev, pieces->address, pieces->len, DMA_TO_DEVICE);
}

/*
 * Maps what follows @skip bytes of the head, and the fragments, to at most
 * MAX_SKB_FRAGS + 1 @pieces. One with no bytes is left out. Returns how many
 * there are, or -ENOMEM with none mapped.
 */
int rust_helper_skb_map_pieces(struct device *dev, const struct sk_buff *skb, unsigned int skip,
			       struct rust_net_piece *pieces)
{
	const skb_frag_t *frag = skb_shinfo(skb)->frags, *end = frag + skb_shinfo(skb)->nr_frags;
	struct rust_net_piece *piece = pieces;

	piece->len = skb_headlen(skb) - skip;
	if (piece->len) {
		piece->address = dma_map_single(dev, skb->data + skip, piece->len, DMA_TO_DEVICE);
		if (dma_mapping_error(dev, piece->address))
			return -ENOMEM;
		piece++;
	}
	for (; frag < end; frag++) {
		piece->len = skb_frag_size(frag);
		if (!piece->len)
			continue;
		piece->address = skb_frag_dma_map(dev, frag);
		if (dma_mapping_error(dev, piece->address)) {
			rust_helper_unmap_pieces(dev, pieces, piece - pieces);
			return -ENOMEM;
		}
		piece++;
	}
	return piece - pieces;
}

void rust_helper_skb_drop(struct sk_buff *skb)
{
	dev_kfree_skb_any(skb);
}

/* The last use of a frame before its card gets it. Returns whether the batch ends. */
bool rust_helper_netdev_tx_sent_skb(struct netdev_queue *queue, struct sk_buff *skb,
				    unsigned int bytes, bool has_timestamp, bool is_full)
{
	if (unlikely(has_timestamp))
		skb_shinfo(skb)->tx_flags |= SKBTX_IN_PROGRESS;
	skb_tx_timestamp(skb);
	return __netdev_tx_sent_queue(queue, bytes, netdev_xmit_more() && !is_full);
}

void rust_helper_skb_report_timestamp(struct sk_buff *skb, u64 nanoseconds)
{
	struct skb_shared_hwtstamps stamps = { .hwtstamp = ns_to_ktime(nanoseconds) };

	skb_tstamp_tx(skb, &stamps);
}

/* Returns whether the driver has stopped the queue. */
bool rust_helper_netdev_tx_completed(struct netdev_queue *queue, unsigned int frames,
				     unsigned int bytes)
{
	netdev_tx_completed_queue(queue, frames, bytes);
	/* Pairs with the barrier in rust_helper_netif_tx_stop_queue(). BQL has its own. */
	if (!IS_ENABLED(CONFIG_BQL))
		smp_mb();
	return netif_tx_queue_stopped(queue);
}

struct netdev_queue *rust_helper_netdev_get_tx_queue(struct net_device *dev, unsigned int index)
{
	return netdev_get_tx_queue(dev, index);
}

void rust_helper_netif_tx_stop_queue(struct netdev_queue *queue)
{
	netif_tx_stop_queue(queue);
	smp_mb__after_atomic();
}

void rust_helper_netdev_tx_reset_queue(struct netdev_queue *queue)
{
	netdev_tx_reset_queue(queue);
}

void rust_helper_netif_tx_lock_queue(struct netdev_queue *queue)
{
	__netif_tx_lock_bh(queue);
}

void rust_helper_netif_tx_unlock_queue(struct netdev_queue *queue)
{
	__netif_tx_unlock_bh(queue);
}

/* Has one CPU send on a queue, beginning with those near the card. */
void rust_helper_netif_spread_queue(struct net_device *dev, u16 index)
{
	unsigned int cpu = cpumask_local_spread(index, dev_to_node(dev->dev.parent));

	netif_set_xps_queue(dev, cpumask_of(cpu), index);
}

void rust_helper_netif_napi_add(struct net_device *dev, struct napi_struct *napi,
				int (*poll)(struct napi_struct *, int), bool receives)
{
	if (receives)
		netif_napi_add(dev, napi, poll);
	else
		netif_napi_add_tx(dev, napi, poll);
}

void rust_helper_netif_napi_del(struct napi_struct *napi)
{
	netif_napi_del(napi);
}

void rust_helper_napi_schedule_irqoff(struct napi_struct *napi)
{
	napi_schedule_irqoff(napi);
}

/* The same from a thread. Enabling bottom halves runs the poll. */
void rust_helper_napi_kick(struct napi_struct *napi)
{
	local_bh_disable();
	napi_schedule(napi);
	local_bh_enable();
}

struct page_pool *rust_helper_page_pool_for_napi(struct device *dev, struct napi_struct *napi,
						 unsigned int queue, unsigned int pages)
{
	struct page_pool_params params = {
		.flags = PP_FLAG_DMA_MAP | PP_FLAG_DMA_SYNC_DEV,
		.pool_size = pages,
		.nid = NUMA_NO_NODE,
		.dev = dev,
		.napi = napi,
		.netdev = napi->dev,
		.queue_idx = queue,
		.dma_dir = DMA_FROM_DEVICE,
		.max_len = PAGE_SIZE,
	};

	return page_pool_create(&params);
}

/*
 * A pool must not be given a mask that lets it sleep: it would do so with
 * bottom halves disabled, when its xarray of mappings needs a node. So any
 * reclaim is done here, for a page that is freed at once. Others may take what
 * that has made free, or it may be the DMA mapping that fails.
 */
static noinline struct page *take_page_or_reclaim(struct page_pool *pool)
{
	struct page *page = page_pool_alloc_pages(pool, GFP_NOWAIT);

	for (int tries = 8; !page && tries; tries--) {
		free_page(__get_free_page(GFP_KERNEL | __GFP_NOWARN));
		page = page_pool_dev_alloc_pages(pool);
	}
	return page;
}

/*
 * Takes a page that has so many references, or @shares. In a poll it may use
 * the reserves, which swapping over the network needs.
 */
struct page *rust_helper_page_pool_take(struct page_pool *pool, unsigned int shares, bool may_sleep,
					dma_addr_t *address)
{
	gfp_t in_poll = GFP_ATOMIC | __GFP_MEMALLOC | __GFP_NOWARN;
	struct page *page = may_sleep ? take_page_or_reclaim(pool) :
					page_pool_alloc_pages(pool, in_poll);

	if (page) {
		page_pool_fragment_page(page, shares);
		*address = page_pool_get_dma_addr(page);
	}
	return page;
}

void rust_helper_page_pool_give_back(struct page_pool *pool, struct page *page)
{
	page_pool_put_full_page(pool, page, false);
}

/* Gives @skb up to @len bytes of @buffer as its @nth fragment. Returns how many. */
static __always_inline unsigned int add_buffer(struct sk_buff *skb, struct page_pool *pool, int nth,
					       const struct rust_net_buffer *buffer,
					       unsigned int len)
{
	unsigned int used = min(len, buffer->len);

	page_pool_dma_sync_for_cpu(pool, buffer->page, buffer->offset, used);
	skb_add_rx_frag(skb, nth, buffer->page, buffer->offset, used, buffer->truesize);
	return used;
}

static noinline void add_later_buffers(struct sk_buff *skb, struct page_pool *pool,
				       const struct rust_net_buffer *buffers, unsigned int len)
{
	for (int nth = 1; len; nth++)
		len -= add_buffer(skb, pool, nth, &buffers[nth], len);
}

/*
 * Passes on a frame of @len bytes. It takes over as many of @buffers as that
 * needs, and at least one, unless it returns false.
 */
bool rust_helper_napi_deliver(struct napi_struct *napi, struct page_pool *pool,
			      const struct rust_net_buffer *buffers, unsigned int len,
			      const struct rust_net_offloads *offloads, u16 queue)
{
	struct sk_buff *skb;

	net_prefetch(page_address(buffers->page) + buffers->offset);
	skb = napi_get_frags(napi);
	if (unlikely(!skb))
		return false;

	len -= add_buffer(skb, pool, 0, buffers, len);
	if (len)
		add_later_buffers(skb, pool, buffers, len);
	skb_mark_for_recycle(skb);
	skb_record_rx_queue(skb, queue);
	if (offloads->checksum_ok)
		skb->ip_summed = CHECKSUM_UNNECESSARY;
	if (offloads->hash_type != PKT_HASH_TYPE_NONE)
		skb_set_hash(skb, offloads->hash, offloads->hash_type);
	else
		skb_clear_hash(skb);
	if (offloads->vlan_protocol)
		__vlan_hwaccel_put_tag(skb, htons(offloads->vlan_protocol), offloads->vlan_tag);
	skb_hwtstamps(skb)->hwtstamp = ns_to_ktime(offloads->timestamp);
	napi_gro_frags(napi);
	return true;
}

/* These have stubs where the kernel has no PTP clocks. */
struct ptp_clock *rust_helper_ptp_add_clock(struct ptp_clock_info *info, struct device *parent)
{
	return ptp_clock_register(info, parent);
}

void rust_helper_ptp_remove_clock(struct ptp_clock *clock)
{
	ptp_clock_unregister(clock);
}

int rust_helper_ptp_index_of_clock(struct ptp_clock *clock)
{
	return ptp_clock_index(clock);
}

u64 rust_helper_real_time_ns(void)
{
	return ktime_get_real_ns();
}
