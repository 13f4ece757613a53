// SPDX-License-Identifier: GPL-2.0
/* The tracepoints, and the functions through which rust/trace reaches them. */

#define CREATE_TRACE_POINTS
#include "trace.h"

#include "prototypes.h"

bool rhca_traces_commands(void)
{
	return trace_rhca_command_post_enabled() ||
	       trace_rhca_command_done_enabled();
}

void rhca_trace_command_post(const struct device *dev, const char *opcode,
			     u16 token, u32 modifier)
{
	trace_rhca_command_post(dev, opcode, token, modifier);
}

void rhca_trace_command_done(const struct device *dev, const char *opcode,
			     u16 token, const char *status, u64 ns)
{
	trace_rhca_command_done(dev, opcode, token, status, ns);
}

void rhca_trace_event(const struct device *dev, u32 eqn, const char *type,
		      u8 subtype, u32 number)
{
	trace_rhca_event(dev, eqn, type, subtype, number);
}
