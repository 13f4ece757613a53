// SPDX-License-Identifier: GPL-2.0

//! The rules for a ConnectX's Ethernet ports.
//!
//! - The QPNs in RSS and in steering become 1, unless they are 0. So does the RSS key, which is
//!   random.
//! - RoCE v2's source port is made from two QPNs, and keeps only its top bits. A v2 MAD's source is
//!   a QP that stands in for QP1, whose number becomes 2.
//! - A frame's buffer lies wherever the kernel put it, so its address keeps nothing but being there.
//! - What follows an inline frame or LSO's headers, up to the next 16 bytes, is left from earlier WQEs.

use super::{address, apply, key, UNIT};
use prm::{
    cmd::{Control, Hcr, Opcode},
    connectx::{self, LsoSegment, PortSetting, QpContext, RqpCalc, RssContext, SetPortModifier},
    mad::MAD_SIZE,
    qp::{Service, QP_CONTEXT_OFFSET},
    wqe::{DataSegment, InlineSegment},
    Layout,
};

/// Whether a command is the CONFIG_DEV that only reads.
pub fn is_config_query(command: &[u8]) -> bool {
    let control = Hcr::decode(command).control;
    (control.opcode, control.op_modifier) == (Opcode::CONFIG_DEV, connectx::CONFIG_DEV_GET)
}

/// Whether a SET_MCAST_FLTR turns the filter off, as drivers do before they fill it.
pub fn starts_multicast_list(command: &[u8]) -> bool {
    Hcr::decode(command).control.op_modifier == connectx::MulticastFilter::DISABLE.0
}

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
    apply::<QpContext>(bytes, "roce_entropy", |port| port & 0xc000);
    if !QpContext::decode(bytes).rss {
        return;
    }
    let bytes = &mut bytes[connectx::RSS_CONTEXT_OFFSET..];
    apply::<RssContext>(bytes, "base_qpn default_qpn udp_base_qpn", address);
    let key = &mut super::inside::<RssContext>(bytes, "key")[..connectx::RSS_KEY_SIZE];
    for word in key.chunks_mut(4) {
        word.fill(word.iter().any(|&byte| byte != 0).into());
    }
}

/// Takes the number of a QP that stands in for QP1 out of the DETH with which `headers` end.
fn source_qpn(headers: &mut [u8]) {
    if let Some(qpn) = headers.last_chunk_mut() {
        *qpn = u32::from_be_bytes(*qpn).min(2).to_be_bytes();
    }
}

/// A frame of QP1, with the place for its ICRC.
pub fn mad_packet(bytes: &mut [u8]) {
    let headers = bytes.len().saturating_sub(MAD_SIZE + 4);
    source_qpn(&mut bytes[..headers]);
}

/// A WQE of QP1, whose headers are inline.
pub fn mad_wqe(bytes: &mut [u8]) {
    let end = UNIT + end_of_inline(&bytes[UNIT..]);
    source_qpn(&mut bytes[..end]);
}

/// The WQE of a send ring, after its control segment.
pub fn send(opcode: &str, bytes: &mut [u8]) {
    let headers = match opcode {
        "LSO" => LsoSegment::SIZE + usize::from(LsoSegment::decode(bytes).header_size),
        _ if InlineSegment::decode(bytes).inline => end_of_inline(bytes),
        _ => 0,
    };
    let (first, rest) = bytes.split_at_mut(headers.next_multiple_of(UNIT));
    first[headers..].fill(0);
    buffers(rest);
}

/// Inline data that reaches the end of a block goes on in another segment.
fn end_of_inline(bytes: &[u8]) -> usize {
    let mut end = 0;
    while end % UNIT == 0 && InlineSegment::decode(&bytes[end..]).inline {
        end += InlineSegment::SIZE + usize::from(InlineSegment::decode(&bytes[end..]).byte_count);
    }
    end
}

pub fn buffers(bytes: &mut [u8]) {
    for segment in bytes.chunks_exact_mut(DataSegment::SIZE) {
        apply::<DataSegment>(segment, "lkey", key);
        apply::<DataSegment>(segment, "address", address);
    }
}
