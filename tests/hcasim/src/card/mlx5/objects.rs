// SPDX-License-Identifier: GPL-2.0

//! Owns the numbers that firmware gives out, and the objects that are only a number: UARs, PDs,
//! XRC domains and transport domains.

use super::{
    call::{named, reply_inline, Call},
    firmware::{Parts, MAX_LOG_UAR_PAGE_SIZE},
    qp::CreatedQp,
    sq::CreatedSq,
    FIRST_UAR,
};
use crate::card::{
    function::{monitor::Monitor, Function},
    outcome::{not_owned, require, Outcome, Refusal},
};
use prm::{
    mlx5::{CommandHeader, GeneralCaps, ObjectNumber, Opcode, Service, Status, PAGE_SHIFT},
    Layout,
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Object numbers have 24 bits.
const NUMBER_BITS: u8 = 24;
/// The transport keeps an XRC domain in 16 bits.
const XRCD_BITS: u8 = 16;

/// The numbers from `first` up to 2^`log_count`.
pub fn numbers(first: u32, log_count: u8) -> Range<u32> {
    first..1 << log_count.min(NUMBER_BITS)
}

/// Gives numbers out round-robin, so that a late packet, key or event is unlikely to reach a new
/// object.
#[derive(Default)]
pub struct Cursor(u32);

impl Cursor {
    /// Replies with the next of `numbers` that is not `taken`.
    pub fn grant(
        &mut self,
        monitor: &Monitor,
        call: &mut Call<'_>,
        numbers: Range<u32>,
        taken: impl Fn(u32) -> bool,
    ) -> Outcome<u32> {
        let next = self.0.max(numbers.start).min(numbers.end);
        let mut all = (next..numbers.end).chain(numbers.start..next);
        let number = all
            .find(|&number| !taken(number))
            .ok_or(Refusal::blameless(Status::EXCEED_LIM.0))?;
        reply_inline(monitor, call, ObjectNumber { number })?;
        self.0 = number + 1;
        Ok(number)
    }
}

/// Objects that the transport knows nothing of, by number.
#[derive(Default)]
pub struct Table<T> {
    pub cursor: Cursor,
    pub entries: FxHashMap<u32, T>,
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn has(&self, number: u32) -> bool {
        self.entries.contains_key(&number)
    }

    pub fn require(&self, kind: &str, number: u32) -> Outcome {
        self.has(number)
            .then_some(())
            .ok_or_else(|| not_owned(kind, number))
    }

    /// Adds an object, and replies with its number.
    pub fn add(
        &mut self,
        monitor: &Monitor,
        call: &mut Call<'_>,
        numbers: Range<u32>,
        object: T,
    ) -> Outcome {
        let taken = |number| self.entries.contains_key(&number);
        let number = self.cursor.grant(monitor, call, numbers, taken)?;
        self.entries.insert(number, object);
        Ok(())
    }

    /// Removes an object, which nothing may be using.
    pub fn remove(&mut self, kind: &str, number: u32, in_use: bool) -> Outcome {
        self.require(kind, number)?;
        require_unused(kind, number, in_use)?;
        self.entries.remove(&number);
        Ok(())
    }
}

pub fn require_unused(kind: &str, number: u32, in_use: bool) -> Outcome {
    require!(
        !in_use,
        ObjectState,
        BAD_RES_STATE,
        "{kind} {number:#x} is in use"
    );
    Ok(())
}

/// What firmware keeps of an open function's objects, besides what the transport has.
#[derive(Default)]
pub struct Objects {
    /// The first of each page of the host.
    pub uars: Table<()>,
    /// Log2 of the UARs in such a page.
    log_uars_per_page: u32,
    pub pds: Table<()>,
    pub xrcds: Table<()>,
    pub transport_domains: Table<()>,
    /// Each with its transport domain.
    pub tises: Table<u32>,
    /// In any state.
    pub qps: FxHashMap<u32, CreatedQp>,
    pub sqs: FxHashMap<u32, CreatedSq>,
    /// A doorbell does not tell a QP from an SQ, so they share their numbers.
    pub next_qp: Cursor,
    /// An event does not tell an RMP from an XRC SRQ, so they share theirs.
    pub next_srq: Cursor,
    pub next_cq: Cursor,
    pub next_eq: Cursor,
    pub next_mkey: Cursor,
    pub next_counter_set: Cursor,
    /// SET_HCA_CAP has not asked for atomics' results in the host's byte order.
    pub big_endian_results: bool,
}

impl Objects {
    /// `mlx5_ib` passes on whichever UAR a process names, so a wrong one is no violation.
    pub fn require_uar(&self, uar: u32) -> Outcome {
        self.uars
            .has(uar >> self.log_uars_per_page << self.log_uars_per_page)
            .then_some(())
            .ok_or(Refusal::blameless(Status::BAD_RES_STATE.0))
    }
}

/// Log2 of the size of the host's pages, as the driver has given it.
fn host_page_shift(caps: &GeneralCaps) -> u32 {
    PAGE_SHIFT + u32::from(caps.log_uar_page_size.min(MAX_LOG_UAR_PAGE_SIZE))
}

/// Log2 of the bytes from one UAR to the next.
pub fn uar_shift(caps: &GeneralCaps) -> u32 {
    match caps.uar_4k {
        true => PAGE_SHIFT,
        false => host_page_shift(caps),
    }
}

/// Gives all the UARs of a page of the host, and replies with the number of the first.
fn alloc_uar(function: &Function, objects: &mut Objects, call: &mut Call<'_>) -> Outcome {
    let (caps, Table { cursor, entries }) = (call.caps, &mut objects.uars);
    let area = 1u64 << (20 + caps.log_uar_area_mib).min(63);
    let end = function.profile.pci.register_bar_size().min(area) >> uar_shift(&caps);
    let log_count = host_page_shift(&caps) - uar_shift(&caps);
    let taken = |number: u32| number % (1 << log_count) != 0 || entries.contains_key(&number);
    let number = cursor.grant(&function.monitor, call, FIRST_UAR..end as u32, taken)?;
    entries.insert(number, ());
    objects.log_uars_per_page = log_count;
    Ok(())
}

/// ALLOC_PD, ALLOC_UAR, ALLOC_XRCD and ALLOC_TRANSPORT_DOMAIN.
pub fn alloc(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let caps = call.caps;
    let (table, numbers) = match CommandHeader::decode(call.input).opcode {
        Opcode::ALLOC_PD => (&mut objects.pds, numbers(0, caps.log_max_pds)),
        // Domain 0 is that of the QPs and SRQs which are in none.
        Opcode::ALLOC_XRCD => (
            &mut objects.xrcds,
            numbers(1, caps.log_max_xrcds.min(XRCD_BITS)),
        ),
        Opcode::ALLOC_TRANSPORT_DOMAIN => (
            &mut objects.transport_domains,
            numbers(1, caps.log_max_transport_domains),
        ),
        _ => return alloc_uar(function, objects, call),
    };
    table.add(&function.monitor, call, numbers, ())
}

pub fn dealloc_pd(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let pd = named(function, call)?;
    // `mlx5_core` names PD 0 in a QP for UMRs and in an SQ with no TIS, whoever has it.
    let in_use = function
        .tables
        .mkeys
        .keys
        .values()
        .any(|key| key.context.pd == pd)
        || transport.srqs.queues.values().any(|srq| srq.pd == pd)
        || objects
            .qps
            .values()
            .any(|qp| qp.context.pd == pd && qp.context.service != Service::UMR)
        || objects
            .sqs
            .values()
            .any(|sq| sq.context.wq.pd == pd && sq.context.tis_count != 0);
    objects.pds.remove("PD", pd, in_use)
}

/// A process can give a UAR back while its queues name it.
pub fn dealloc_uar(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    objects.uars.remove("UAR", named(function, call)?, false)
}

pub fn dealloc_xrcd(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let xrcd = named(function, call)?;
    let in_use = transport
        .srqs
        .queues
        .values()
        .any(|srq| u32::from(srq.xrcd) == xrcd)
        || objects.qps.values().any(|qp| qp.context.xrcd == xrcd);
    objects.xrcds.remove("XRC domain", xrcd, in_use)
}

pub fn dealloc_transport_domain(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let domain = named(function, call)?;
    let in_use = objects.tises.entries.values().any(|&own| own == domain);
    objects
        .transport_domains
        .remove("transport domain", domain, in_use)
}
