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
#include <linux/rtnetlink.h>
#include <linux/tcp.h>
#include <linux/timecounter.h>
#include <net/dcbnl.h>
#include <net/devlink.h>
#include <net/netdev_queues.h>
#include <net/page_pool/helpers.h>

#include "prototypes.h"

void *rust_helper_netdev_priv(const struct net_device *dev)
{
	return netdev_priv(dev);
}

void rust_helper_set_netdev_devlink_port(struct net_device *dev, struct devlink_port *port)
{
	SET_NETDEV_DEVLINK_PORT(dev, port);
}
