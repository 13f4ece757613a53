// SPDX-License-Identifier: GPL-2.0
// A library of the project's own, which a guest must find as the host would.

#include <infiniband/verbs.h>

// The LID of the first InfiniBand port if that is Active, and otherwise 0.
int active_lid(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
	struct ibv_port_attr port;

	if (!context || ibv_query_port(context, 1, &port) || port.state != IBV_PORT_ACTIVE)
		return 0;
	return port.lid;
}
