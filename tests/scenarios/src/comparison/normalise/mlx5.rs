// SPDX-License-Identifier: GPL-2.0

//! The same rules for mlx5. Its firmware numbers the objects, so a number becomes 1 unless it is 0.
//! A PD's can be 0, and so can that of the object which a command names; those become 0.

use super::{address, any, apply, data_segments, in_page, inside, key, mad, mtt_entry, UNIT};
use prm::{
    mad::MAD_SIZE,
    mlx5::*,
    wqe::{AtomicSegment, DataSegment, RemoteSegment},
    Layout,
};

/// The initialisation segment and the clock lie before the UARs.
const FIRST_UAR: usize = 0x2000;

/// Whether a write to BAR 0 rings a doorbell of a CQ or a send queue.
pub fn is_for_queue(offset: usize) -> bool {
    offset >= FIRST_UAR
        && ![EQ_ARM_DOORBELL, EQ_UPDATE_DOORBELL].contains(&(offset % (1 << PAGE_SHIFT)))
}

/// A write to BAR 0. Gives its place.
pub fn register(offset: usize, bytes: &mut [u8], counter: impl Fn(u64) -> u64) -> String {
    match (offset, offset % (1 << PAGE_SHIFT)) {
        (COMMAND_DOORBELL, _) => {
            // Each bit is an entry of the queue.
            let entries = bytes.iter().map(|byte| byte.count_ones()).sum::<u32>();
            bytes.copy_from_slice(&entries.to_be_bytes());
        }
        _ if offset == QUEUE_ADDRESS + 4 => {
            apply::<EntryControl>(bytes, "token signature", any);
            bytes[2] &= 0xf;
        }
        (..FIRST_UAR, _) => {}
        (_, BLUEFLAME..) => {
            apply::<SendDoorbell>(bytes, "qpn", any);
            apply::<SendDoorbell>(bytes, "index", counter);
            return "to a BlueFlame register".into();
        }
        (_, in_uar) => {
            if in_uar == CQ_DOORBELL {
                apply::<CqDoorbell>(bytes, "cqn", any);
                apply::<CqArm>(bytes, "consumer", counter);
            } else {
                apply::<EqDoorbell>(bytes, "eqn consumer", any);
            }
            return format!("at {in_uar:#x} in a UAR");
        }
    }
    format!("at {offset:#x} in BAR 0")
}

/// The length of the context that a list of pages follows.
fn before_pages(opcode: Opcode) -> Option<usize> {
    match opcode {
        Opcode::MANAGE_PAGES => Some(0),
        Opcode::CREATE_EQ => Some(CreateEq::SIZE),
        Opcode::CREATE_CQ | Opcode::MODIFY_CQ => Some(CreateCq::SIZE),
        Opcode::CREATE_QP => Some(QpParameters::SIZE),
        Opcode::CREATE_SQ => Some(SqParameters::SIZE),
        Opcode::CREATE_RMP => Some(RmpParameters::SIZE),
        Opcode::CREATE_XRC_SRQ => Some(XrcSrqContext::SIZE),
        Opcode::CREATE_MKEY => Some(CreateMkey::SIZE),
        _ => None,
    }
}

pub fn entry(opcode: Opcode, bytes: &mut [u8]) {
    apply::<Entry>(bytes, "input_block output_block", address);
    if let Some(context) = before_pages(opcode) {
        apply::<Entry>(bytes, "input_length", |length| {
            length.min((INLINE_SIZE + context + 1) as u64)
        });
    }
    if opcode == Opcode::MANAGE_PAGES {
        apply::<Entry>(bytes, "output_length", address);
    }
    // The input is compared as a whole, and the model checks the signature.
    inside::<Entry>(bytes, "input")[..INLINE_SIZE].fill(0);
    apply::<EntryControl>(inside::<Entry>(bytes, "control"), "token signature", any);
}

/// The service of the QP whose context a command's `message` has.
pub fn service(message: &[u8]) -> Option<Service> {
    let has_context = CommandHeader::decode(message)
        .opcode
        .to_string()
        .ends_with("_QP");
    let payload = message.get(INLINE_SIZE..INLINE_SIZE + QpParameters::SIZE);
    payload
        .filter(|_| has_context)
        .map(|payload| QpParameters::decode(payload).context.service)
}

/// What sets a command apart from others with its opcode, which do other jobs.
pub fn job(message: &[u8]) -> Option<String> {
    let (header, payload) = (CommandHeader::decode(message), message.get(INLINE_SIZE..)?);
    Some(match header.opcode {
        Opcode::ACCESS_REG => AccessRegister::decode(&message[CommandHeader::SIZE..])
            .register
            .to_string(),
        Opcode::MANAGE_PAGES | Opcode::QUERY_PAGES | Opcode::QUERY_HCA_CAP => {
            header.modifier.to_string()
        }
        Opcode::CREATE_MKEY => match MkeyContext::decode(payload) {
            context if context.free => format!("free {}", context.access_mode),
            context => context.access_mode.to_string(),
        },
        _ => service(message)?.to_string(),
    })
}

fn work_queue(bytes: &mut [u8]) {
    apply::<WorkQueue>(bytes, "uar record", address);
    apply::<WorkQueue>(bytes, "pd log_page_size page_offset", any);
}

/// Cuts the list of pages off a command's `message`, and gives its entries.
pub fn message(message: &mut Vec<u8>) -> Vec<Vec<u8>> {
    let (opcode, has_qp_context) = (
        CommandHeader::decode(message).opcode,
        service(message).is_some(),
    );
    let end = before_pages(opcode).map_or(usize::MAX, |context| INLINE_SIZE + context);
    let mut pages = message.split_off(end.min(message.len()));
    pages
        .chunks_exact_mut(PageAddress::SIZE)
        .for_each(mtt_entry);
    message.resize(message.len().max(INLINE_SIZE), 0);
    let (inline, payload) = message.split_at_mut(INLINE_SIZE);
    let arguments = &mut inline[CommandHeader::SIZE..];

    let name = opcode.to_string();
    let numbered = [
        "DEALLOC_", "DESTROY_", "_MCG", "_QP", "_CQ", "_SQ", "_RMP", "_SRQ",
    ];
    if numbered.iter().any(|part| name.contains(part)) {
        apply::<ObjectNumber>(arguments, "number", any);
    }
    // The size of a queue's pages, and its offset in the first, follow from the memory that it gets.
    match opcode {
        Opcode::MANAGE_PAGES => apply::<Pages>(arguments, "count", address),
        Opcode::MAD_IFC => mad(&mut payload[..MAD_SIZE]),
        Opcode::QUERY_Q_COUNTER => apply::<CounterSetQuery>(payload, "number", address),
        Opcode::CREATE_EQ => {
            apply::<EqContext>(payload, "uar vector", address);
            apply::<EqContext>(payload, "log_size log_page_size", any);
        }
        Opcode::CREATE_CQ | Opcode::MODIFY_CQ => {
            apply::<CqContext>(payload, "uar eqn record", address);
            apply::<CqContext>(payload, "log_page_size page_offset", any);
        }
        Opcode::CREATE_MKEY => {
            apply::<CreateMkey>(payload, "octwords", address);
            apply::<MkeyContext>(payload, "variant pd", any);
            apply::<MkeyContext>(payload, "start", in_page);
            if !pages.is_empty() {
                apply::<MkeyContext>(payload, "translation_octwords log_page_size", address);
            }
        }
        Opcode::CREATE_RMP => work_queue(inside::<RmpParameters>(payload, "wq")),
        Opcode::CREATE_XRC_SRQ => {
            apply::<XrcSrqContext>(payload, "xrcd cqn record", address);
            apply::<XrcSrqContext>(payload, "pd log_page_size page_offset", any);
        }
        Opcode::CREATE_TIS => apply::<TisParameters>(payload, "transport_domain", address),
        Opcode::CREATE_SQ => {
            apply::<SqParameters>(payload, "cqn tisn", address);
            work_queue(inside::<SqParameters>(payload, "wq"));
        }
        _ if has_qp_context => {
            let context = inside::<QpParameters>(payload, "context");
            let numbers = "counter_set uar remote_qpn send_cqn xrcd receive_cqn record srqn";
            apply::<QpContext>(context, numbers, address);
            apply::<QpContext>(context, "pd log_page_size page_offset", any);
        }
        _ => {}
    }
    pages.chunks(PageAddress::SIZE).map(Vec::from).collect()
}

pub fn queue_record(class: &str, name: &str, bytes: &mut [u8], counter: impl Fn(u64) -> u64) {
    match (class, name) {
        ("send", _) => send(name, bytes),
        ("receive", "RQ") => data_segments(bytes),
        ("receive", _) => data_segments(&mut bytes[SrqNextSegment::SIZE..]),
        ("mtt", _) => bytes.chunks_mut(MttEntry::SIZE).for_each(mtt_entry),
        ("record", "CQ") => {
            apply::<CqRecord>(bytes, "consumer", any);
            apply::<CqArm>(inside::<CqRecord>(bytes, "arm"), "consumer", counter);
        }
        ("record", "SQ") => apply::<QueueRecord>(bytes, "receives sends", counter),
        // The receives' word comes alone.
        ("record", _) => apply::<prm::connectx::ReceiveRecord>(bytes, "counter", counter),
        _ => {}
    }
}

fn umr(bytes: &mut [u8]) {
    let (control, rest) = bytes.split_at_mut(UmrControl::SIZE);
    let (context, list) = rest.split_at_mut(MkeyContext::SIZE);
    apply::<MkeyContext>(context, "variant pd", any);
    apply::<MkeyContext>(context, "start", in_page);
    if UmrControl::decode(control).inline {
        list.chunks_mut(MttEntry::SIZE).for_each(mtt_entry);
    } else {
        apply::<DataSegment>(list, "lkey", key);
        apply::<DataSegment>(list, "address", |at| at % TRANSLATION_POINTER_ALIGN as u64);
    }
}

/// `name` is the WQE's service and opcode.
fn send(name: &str, bytes: &mut [u8]) {
    let (service, opcode) = name.split_once('/').unwrap_or_default();
    let (control, mut bytes) = bytes.split_at_mut(ControlSegment::SIZE);
    apply::<SendDoorbell>(control, "qpn", any);
    if ["SEND_INVALIDATE", "UMR"].contains(&opcode) {
        apply::<ControlSegment>(control, "immediate", key);
    }
    if ["UD", "QP0", "QP1"].contains(&service) {
        apply::<AddressVector>(bytes, "qpn", address);
        bytes = &mut bytes[AddressVector::SIZE..];
        // No gather entry is all zeros, so this is an IPoIB QP's.
        if bytes.starts_with(&[0; IPOIB_PADDING]) {
            let headers = EthernetSegment::decode(&bytes[IPOIB_PADDING..]).inline_size;
            let segment = (INLINE_HEADERS + usize::from(headers)).next_multiple_of(UNIT);
            bytes = &mut bytes[IPOIB_PADDING + segment..];
        }
    }
    let before_data = match opcode {
        "UMR" => return umr(bytes),
        "NOP" | "SEND" | "SEND_IMM" | "SEND_INVALIDATE" | "LSO" => 0,
        _ => {
            apply::<RemoteSegment>(bytes, "address", in_page);
            apply::<RemoteSegment>(bytes, "rkey", key);
            RemoteSegment::SIZE + usize::from(!opcode.starts_with("RDMA")) * AtomicSegment::SIZE
        }
    };
    data_segments(&mut bytes[before_data..]);
}
