/* SPDX-License-Identifier: GPL-2.0 */
/* Tracepoints, which only C can define. */

#undef TRACE_SYSTEM
#define TRACE_SYSTEM rhca

#if !defined(_RHCA_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _RHCA_TRACE_H

#include <linux/device.h>
#include <linux/tracepoint.h>

TRACE_EVENT(rhca_command_post,
	TP_PROTO(const struct device *dev, const char *opcode, u16 token, u32 modifier),
	TP_ARGS(dev, opcode, token, modifier),
	TP_STRUCT__entry(
		__string(dev, dev_name(dev))
		__string(opcode, opcode)
		__field(u16, token)
		__field(u32, modifier)
	),
	TP_fast_assign(
		__assign_str(dev);
		__assign_str(opcode);
		__entry->token = token;
		__entry->modifier = modifier;
	),
	TP_printk("%s %s token=0x%x modifier=0x%x", __get_str(dev),
		  __get_str(opcode), __entry->token, __entry->modifier)
);

TRACE_EVENT(rhca_command_done,
	TP_PROTO(const struct device *dev, const char *opcode, u16 token,
		 const char *status, u64 ns),
	TP_ARGS(dev, opcode, token, status, ns),
	TP_STRUCT__entry(
		__string(dev, dev_name(dev))
		__string(opcode, opcode)
		__string(status, status)
		__field(u16, token)
		__field(u64, ns)
	),
	TP_fast_assign(
		__assign_str(dev);
		__assign_str(opcode);
		__assign_str(status);
		__entry->token = token;
		__entry->ns = ns;
	),
	TP_printk("%s %s token=0x%x ns=%llu status=%s", __get_str(dev),
		  __get_str(opcode), __entry->token, __entry->ns,
		  __get_str(status))
);

TRACE_EVENT(rhca_event,
	TP_PROTO(const struct device *dev, u32 eqn, const char *type, u8 subtype,
		 u32 number),
	TP_ARGS(dev, eqn, type, subtype, number),
	TP_STRUCT__entry(
		__string(dev, dev_name(dev))
		__string(type, type)
		__field(u32, eqn)
		__field(u32, number)
		__field(u8, subtype)
	),
	TP_fast_assign(
		__assign_str(dev);
		__assign_str(type);
		__entry->eqn = eqn;
		__entry->number = number;
		__entry->subtype = subtype;
	),
	TP_printk("%s %s eqn=%u subtype=0x%x number=0x%x", __get_str(dev),
		  __get_str(type), __entry->eqn, __entry->subtype,
		  __entry->number)
);

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE trace
#include <trace/define_trace.h>
