// SPDX-License-Identifier: GPL-2.0

//! Owns the rules for WQEs that only a driver can write, which are those of the queues on the UAR
//! of QP0 and QP1, the rings whose PD has a physical region, or on mlx5 those that may use the reserved L_Key.

use super::{
    qp::{Qp, Role},
    receive_queue::{Receive, LONGEST_ENTRY},
    send_queue::{Request, SendQueue},
};
use crate::{
    card::{
        function::{
            monitor::Monitor,
            tables::{Tables, PAGE},
            Function,
        },
        outcome::{require, Outcome},
        reserved::encode_for,
    },
    memory::Denied,
    profile::Chip,
    stats::Rule,
};
use prm::{
    connectx::{self, INLINE_ALIGN, STAMP},
    infinihost::{self, DoorbellRecord, RecordType},
    qp::Service,
    Layout,
};

const KERNEL_RING: Role = Role::Ring { kernel: true };
/// How far past a WQE a ConnectX may read.
const PREFETCH: u32 = 2048;
/// `mlx4_ib` stamps no WQE of this size, as the size does not fit the field that it goes by.
const UNSTAMPED_STRIDE: u32 = 1024;

/// The bits of `word` that a driver may not set as they are, if it has the layout `L`.
fn undefined<L: Layout>(chip: Chip, word: [u8; 4]) -> u32 {
    let known = encode_for(chip, &L::decode(&word));
    u32::from_be_bytes(std::array::from_fn(|i| word[i] ^ known.as_ref()[i]))
}

fn flags_flaw(chip: Chip, service: Service, word: [u8; 4]) -> Option<String> {
    let is_mlx = service == Service::MLX;
    let bits = match (chip, is_mlx) {
        (Chip::Connectx, true) => undefined::<connectx::MlxFlags>(chip, word),
        (Chip::Connectx, false) => undefined::<connectx::SendFlags>(chip, word),
        (_, true) => undefined::<infinihost::MlxFlags>(chip, word),
        _ if !infinihost::SendFlags::decode(&word).always1 => {
            return Some("bit 0 of the flags is clear".into())
        }
        _ => undefined::<infinihost::SendFlags>(chip, word),
    };
    (bits != 0).then(|| {
        format!("bits {bits:#010x} of the word at 0x8 are reserved, or half of a two-bit field")
    })
}

/// Tells the kernel's queues from those of processes.
#[derive(Default)]
pub struct KernelQueues {
    /// The UAR of QP0 and QP1, which no process has.
    pub uar: Option<u32>,
}

impl KernelQueues {
    fn is_kernel_uar(&self, uar: u32) -> bool {
        self.uar == Some(uar)
    }

    /// A mem-free card scans a UAR's records for doorbells that it has missed. Those that go with a
    /// doorbell, such as `low`, must end at a separator or an unmapped page, before any such as `high`.
    pub fn check_record_gap(&self, function: &Function, uar: u32, low: u32, high: u32) -> Outcome {
        if function.profile.chip != Chip::Memfree || !self.is_kernel_uar(uar) {
            return Ok(());
        }
        let tables = &function.tables;
        let between = tables.record_address(uar, low)?..tables.record_address(uar, high)?;
        let ends_group = |address| {
            let mut bytes = [0; DoorbellRecord::SIZE];
            tables.read_context(address, &mut bytes).is_err()
                || DoorbellRecord::decode(&bytes).kind == RecordType::GROUP_SEPARATOR
        };
        let by = |step| between.clone().step_by(step).any(ends_group);
        require!(
            by(PAGE as usize) || by(DoorbellRecord::SIZE),
            Parameter,
            BAD_PARAM,
            "no gap or separator lies between doorbell records {low} and {high}"
        );
        Ok(())
    }

    /// Checks a send WQE that has just been fetched.
    pub fn check_send_wqe(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        request: &Request,
        ethernet: bool,
    ) {
        let (chip, attributes) = (function.profile.chip, &qp.attributes);
        let is_kernels = attributes.reserved_lkey || attributes.role == KERNEL_RING;
        if let Some(flaw) = request.flaw.filter(|_| is_kernels) {
            let detail = format!("QP {:#x}, {}: {flaw}", qp.qpn, request.opcode);
            function.monitor.blame(Rule::Wqe, "", detail);
        }
        let Some(queue) = qp.sends.as_ref() else {
            return;
        };
        let prefetches = chip == Chip::Connectx && !attributes.no_prefetch;
        let mut flaw = None;
        if attributes.role == KERNEL_RING && prefetches {
            flaw = ring_prefetch_flaw(&function.tables, queue).unwrap_or(None);
        } else if attributes.role == Role::Plain && self.is_kernel_uar(attributes.uar) {
            // On Ethernet, QP1 has part of the destination where XRC has an SRQ.
            let service = match ethernet {
                true => Service::XRC,
                false => attributes.service,
            };
            flaw = flags_flaw(chip, service, request.flags_word);
            if flaw.is_none() && prefetches {
                // iPXE, which asks for no reserved L_Key, stamps its queues only when it makes them.
                let stamps = attributes.reserved_lkey && queue.stride < UNSTAMPED_STRIDE;
                flaw = prefetch_flaw(&function.tables, queue, request.id, stamps).unwrap_or(None);
            }
        }
        if let Some(flaw) = flaw {
            let detail = format!("QP {:#x}, {}: {flaw}", qp.qpn, request.opcode);
            function.monitor.blame(Rule::Wqe, "", detail);
        }
    }

    /// Checks a receive WQE that has just been fetched. An XRC target takes those of processes.
    pub fn check_receive_wqe(&mut self, monitor: &mut Monitor, qp: &Qp, receive: &Receive) {
        let is_kernels = self.is_kernel_uar(qp.attributes.uar) || qp.attributes.role == KERNEL_RING;
        if !is_kernels || qp.attributes.service == Service::XRC {
            return;
        }
        let (mut entries, blank) = (receive.scatter.iter(), (LONGEST_ENTRY, 0));
        if let Some(entry) = entries.find(|entry| (entry.byte_count, entry.address) == blank) {
            let detail = format!(
                "QP {:#x}, receive: key {:#x} does not end a scatter list",
                qp.qpn, entry.lkey
            );
            monitor.blame(Rule::Wqe, "", detail);
        }
    }
}

/// What a card that reads ahead from WQE `counter` could take for a request.
fn prefetch_flaw(
    tables: &Tables,
    queue: &SendQueue,
    counter: u32,
    stamps: bool,
) -> Result<Option<String>, Denied> {
    let ahead = PREFETCH.div_ceil(queue.stride);
    let is_posted = |counter| queue.is_posted(tables, counter);
    let room = queue.size().saturating_sub(ahead + 1);
    if is_posted(counter.wrapping_add(room))? {
        return Ok(Some(format!(
            "fewer than {} WQEs are kept free as headroom",
            ahead + 1
        )));
    }
    let last = counter.wrapping_add(ahead);
    let mut flaw = is_posted(last)?.then(|| format!("WQE {last} is the card's already"));
    let lines = (0..queue.stride).step_by(INLINE_ALIGN).skip(1);
    for offset in lines.filter(|_| stamps) {
        if queue.word(tables, last, offset)? != STAMP.to_be_bytes() {
            flaw = Some(format!("WQE {last} has no stamp at {offset:#x}"));
        }
    }
    // The driver may be writing it once it has posted the one before, so that is read last.
    let may_be_written = is_posted(last.wrapping_sub(1))?;
    Ok(flaw.filter(|_| !may_be_written))
}

/// The same in a ring, whose WQEs have any number of blocks: the last block that a card may read
/// past the posted ones must be stamped as software's.
fn ring_prefetch_flaw(tables: &Tables, queue: &SendQueue) -> Result<Option<String>, Denied> {
    let ahead = PREFETCH.div_ceil(queue.stride);
    if queue.size() <= ahead + 1 {
        return Ok(Some(format!("it cannot keep {} blocks free", ahead + 1)));
    }
    let last = queue.consumed.wrapping_add(ahead - 1);
    // No WQE reaches that far, so the driver writes there only after it has posted the next.
    let unstamped = queue.is_posted(tables, last)? && !queue.is_posted(tables, queue.consumed)?;
    Ok(unstamped.then(|| format!("block {last} is not posted, and has no stamp")))
}
