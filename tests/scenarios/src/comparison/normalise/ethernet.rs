// SPDX-License-Identifier: GPL-2.0

//! The rules for a ConnectX's Ethernet ports.
//!
//! - The QPNs in RSS and in steering become 1, unless they are 0. So does the RSS key, which is
//!   random, and RoCE v2's source port, which is made from two QPNs.
//! - A frame's buffer lies wherever the kernel put it, so its address keeps nothing but being there.
//! - What follows an inline frame or LSO's headers, up to the next 16 bytes, is left from earlier WQEs.

use super::{address, apply, key, UNIT};
use prm::{
    cmd::{Control, Hcr, Opcode},
    connectx::{self, LsoSegment, PortSetting, QpContext, RqpCalc, RssContext, SetPortModifier},
    qp::{Service, QP_CONTEXT_OFFSET},
    wqe::{DataSegment, InlineSegment},
    Layout,
};

/// The port's setting that a command changes, if it is SET_PORT for Ethernet.
pub fn port_setting(command: &[u8]) -> Option<PortSetting> {
    let Hcr {
        in_modifier,
        control: Control {
            opcode,
            op_modifier,
            ..
        },
        ..
    } = Layout::decode(command);
    ((opcode, op_modifier) == (Opcode::SET_IB, connectx::SET_PORT_ETHERNET))
        .then(|| SetPortModifier::decode(&in_modifier.to_be_bytes()).setting)
}

pub fn port_mailbox(setting: PortSetting, bytes: &mut [u8]) {
    if setting == PortSetting::RQP_CALC {
        apply::<RqpCalc>(bytes, "base_qpn promiscuous_qpn multicast_qpn", address);
    }
}

/// What an interface uses a QP for, if the mailbox of its transition says that one does.
pub fn ring_role(mailbox: &[u8]) -> Option<&'static str> {
    let context = QpContext::decode(&mailbox[QP_CONTEXT_OFFSET..]);
    // QP1 and raw packet QPs have this service type too, but a shorter longest message or both queues.
    let is_ring = context.common.service == Service::MLX
        && context.common.log_max_message == connectx::ETHERNET_QP_LOG_MAX_MESSAGE;
    match (context.rss, context.log_sq_size, context.log_rq_size) {
        (true, ..) => Some("RSS QP"),
        (_, 0, 1..) => Some("receive ring"),
        (_, 1.., 0) => Some("send ring"),
        _ => None,
    }
    .filter(|_| is_ring)
}

pub fn qp_context(bytes: &mut [u8]) {
    if !QpContext::decode(bytes).rss {
        return apply::<QpContext>(bytes, "roce_entropy", address);
    }
    let bytes = &mut bytes[connectx::RSS_CONTEXT_OFFSET..];
    apply::<RssContext>(bytes, "base_qpn default_qpn udp_base_qpn", address);
    let key = &mut super::inside::<RssContext>(bytes, "key")[..connectx::RSS_KEY_SIZE];
    for word in key.chunks_mut(4) {
        word.fill(word.iter().any(|&byte| byte != 0).into());
    }
}

/// The WQE of a send ring, after its control segment.
pub fn send(opcode: &str, bytes: &mut [u8]) {
    let headers = match opcode {
        "LSO" => LsoSegment::SIZE + usize::from(LsoSegment::decode(bytes).header_size),
        _ if InlineSegment::decode(bytes).inline => return inline_frame(bytes),
        _ => 0,
    };
    let (first, rest) = bytes.split_at_mut(headers.next_multiple_of(UNIT));
    first[headers..].fill(0);
    buffers(rest);
}

/// A frame that is longer than the rest of the WQE's first block goes on in a second segment.
fn inline_frame(bytes: &mut [u8]) {
    let mut end = 0;
    while end < bytes.len() && end % UNIT == 0 {
        end += InlineSegment::SIZE + usize::from(InlineSegment::decode(&bytes[end..]).byte_count);
    }
    bytes.get_mut(end..).unwrap_or_default().fill(0);
}

pub fn buffers(bytes: &mut [u8]) {
    for segment in bytes.chunks_exact_mut(DataSegment::SIZE) {
        apply::<DataSegment>(segment, "lkey", key);
        apply::<DataSegment>(segment, "address", address);
    }
}
