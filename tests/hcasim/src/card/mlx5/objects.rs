// SPDX-License-Identifier: GPL-2.0

//! Owns the objects that Linux's driver makes in order to load: UARs, PDs, MKeys, counter sets and
//! EQs.

use super::{
    firmware::{arguments, page_list, reply_inline, Call},
    FIRST_UAR, PAGE,
};
use crate::{
    card::{
        commands::parse,
        function::{monitor::Monitor, tables::Tables, Function},
        outcome::{not_owned, require, Outcome},
        transport::eq::{Eq, EqRing, Events},
    },
    memory::Denied,
};
use prm::{
    cmd::Status,
    event::{Eqe, EventType},
    mlx5::PageAddress,
    Layout,
};
use std::{collections::BTreeSet, ops::Range};

/// The memory keys below this index are firmware's.
const FIRST_KEY: u32 = 0x10;
/// In a UAR: an [`EqDoorbell`] that also arms the EQ.
const ARM_EQ: u64 = 0x40;
/// In a UAR: one that does not.
const UPDATE_EQ: u64 = 0x48;

prm::layout! {
    /// The result of a command that makes an object, or the argument of one that destroys it.
    struct Object[8] {
        /// Its number.
        number: u32 = 0x00[23:0],
    }

    /// CREATE_MKEY's payload, for a key that stands for bus addresses. The model has no other kind.
    struct CreateKey[0x100] {
        /// Atomics, remote writes and reads, and local writes and reads.
        access: u8 = 0x00[14:10],
        /// The only QP that may use it, or all ones.
        qpn: u32 = 0x04[31:8],
        /// The key's low byte.
        variant: u8 = 0x04[7:0],
        /// It covers every address.
        unbounded: bool = 0x0c[31],
        /// Its PD.
        pd: u32 = 0x0c[23:0],
    }

    /// The start of CREATE_EQ's payload. The ring's [`PageAddress`]es follow.
    struct CreateEq[0x100] {
        /// Log2 of the number of entries.
        log_size: u8 = 0x0c[28:24],
        /// The UAR that has its doorbells.
        uar: u32 = 0x0c[23:0],
        /// Its MSI-X vector.
        vector: u16 = 0x14[11:0],
        /// Log2 of the size of the ring's pages, in 4 KiB.
        log_page_size: u8 = 0x18[28:24],
        /// Bit n asks for events of type n.
        events: u64 = 0x48[63:0],
    }

    /// An EQE.
    struct Event[0x40] {
        /// What happened.
        kind: EventType = 0x00[23:16],
        /// More about it.
        subtype: u8 = 0x00[7:0],
        /// Depends on the kind.
        data: [u8; 24] = 0x20,
        /// The parity of the pass over the ring that wrote it.
        owner: bool = 0x3c[0],
    }

    /// An EQ's doorbell.
    struct EqDoorbell[4] {
        /// The EQ.
        eqn: u8 = 0x00[31:24],
        /// The events consumed.
        consumer_index: u32 = 0x00[23:0],
    }
}

/// The objects that are only a number.
#[derive(Default)]
pub struct Numbers {
    pub pds: BTreeSet<u32>,
    pub uars: BTreeSet<u32>,
    pub keys: BTreeSet<u32>,
    pub counter_sets: BTreeSet<u32>,
}

/// An EQ's ring, whose pages are listed in the command that made it.
struct PagedRing {
    pages: Vec<u64>,
    page_size: u64,
    size: u32,
}

impl EqRing for PagedRing {
    fn size(&self) -> u32 {
        self.size
    }

    fn write_eqe(&self, tables: &Tables, index: u32, event: Eqe) -> Result<(), Denied> {
        let offset = u64::from(index % self.size) * Event::SIZE as u64;
        let page = self
            .pages
            .get((offset / self.page_size) as usize)
            .ok_or(Denied)?;
        let event = Event {
            kind: event.kind,
            subtype: event.subtype,
            data: event.data,
            owner: index & self.size != 0,
        };
        tables.memory.write(
            (page * PAGE).wrapping_add(offset % self.page_size),
            &event.encode(),
        )
    }
}

impl Numbers {
    /// Takes the number that the command names out of a set.
    fn release(
        &mut self,
        function: &Function,
        call: &Call<'_>,
        kind: &str,
        set: fn(&mut Numbers) -> &mut BTreeSet<u32>,
    ) -> Outcome {
        let Object { number } = arguments(function, call)?;
        match set(self).remove(&number) {
            true => Ok(()),
            false => Err(not_owned(kind, number)),
        }
    }

    pub fn alloc_pd(&mut self, monitor: &Monitor, call: &mut Call<'_>) -> Outcome {
        let pds = &self.pds;
        let numbers = 0..1 << call.caps.log_max_pds;
        let pd = grant(monitor, call, numbers, |pd| pds.contains(&pd))?;
        self.pds.insert(pd);
        Ok(())
    }

    pub fn dealloc_pd(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.release(function, call, "PD", |objects| &mut objects.pds)
    }

    pub fn alloc_uar(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        require!(
            call.caps.log_uar_page_size == 0,
            Parameter,
            BAD_PARAM,
            "the model has only UARs of 4 KiB"
        );
        let area = 1u64 << (20 + call.caps.log_uar_area_mib).min(63);
        let end = (function.profile.pci.register_bar_size().min(area) / PAGE) as u32;
        let uars = &self.uars;
        let uar = grant(&function.monitor, call, FIRST_UAR..end, |uar| {
            uars.contains(&uar)
        })?;
        self.uars.insert(uar);
        Ok(())
    }

    pub fn dealloc_uar(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.release(function, call, "UAR", |objects| &mut objects.uars)
    }

    pub fn alloc_counter_set(&mut self, monitor: &Monitor, call: &mut Call<'_>) -> Outcome {
        // A number has 8 bits, and 0 stands for no set.
        let numbers = 1..1 + u32::from(call.caps.max_counter_sets.min(0xff));
        let sets = &self.counter_sets;
        let set = grant(monitor, call, numbers, |set| sets.contains(&set))?;
        self.counter_sets.insert(set);
        Ok(())
    }

    pub fn dealloc_counter_set(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.release(function, call, "counter set", |objects| {
            &mut objects.counter_sets
        })
    }

    pub fn create_mkey(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let CreateKey { pd, .. } = parse(function, call.payload(CreateKey::SIZE)?)?;
        if !self.pds.contains(&pd) {
            return Err(not_owned("PD", pd));
        }
        // An index has 24 bits.
        let indexes = FIRST_KEY..1 << call.caps.log_max_mkeys.min(24);
        let index = grant(&function.monitor, call, indexes, |index| {
            self.keys.contains(&index)
        })?;
        self.keys.insert(index);
        Ok(())
    }

    pub fn destroy_mkey(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.release(function, call, "key", |objects| &mut objects.keys)
    }

    pub fn create_eq(
        &mut self,
        function: &Function,
        events: &mut Events,
        call: &mut Call<'_>,
    ) -> Outcome {
        let context: CreateEq = parse(function, call.payload(CreateEq::SIZE)?)?;
        let CreateEq {
            log_size,
            uar,
            vector,
            ..
        } = context;
        let caps = call.caps;
        require!(
            (1..=caps.log_max_eq_size).contains(&log_size)
                && vector < function.profile.pci.msix_vectors,
            Parameter,
            BAD_PARAM,
            "an EQ of 2^{log_size} entries on vector {vector}"
        );
        if !self.uars.contains(&uar) {
            return Err(not_owned("UAR", uar));
        }
        let page_size = PAGE << context.log_page_size;
        let pages = ((Event::SIZE as u64) << log_size).div_ceil(page_size) as usize;
        let list = &call.payload(CreateEq::SIZE + pages * PageAddress::SIZE)?[CreateEq::SIZE..];
        let ring = PagedRing {
            pages: page_list(list)?,
            page_size,
            size: 1 << log_size,
        };
        // The doorbell has 8 bits for the number.
        let numbers = 0..1 << caps.log_max_eqs.min(8);
        let eqn = grant(&function.monitor, call, numbers, |eqn| events.has(eqn))?;
        events.add(eqn, Eq::new(ring, uar, vector));
        events.route(context.events, Some(eqn));
        Ok(())
    }
}

/// Replies with the first of `numbers` that is not `taken`.
fn grant(
    monitor: &Monitor,
    call: &mut Call<'_>,
    mut numbers: Range<u32>,
    taken: impl Fn(u32) -> bool,
) -> Outcome<u32> {
    let number = numbers
        .find(|&number| !taken(number))
        .ok_or(Status::EXCEED_LIM)?;
    reply_inline(monitor, call, Object { number })?;
    Ok(number)
}

pub fn destroy_eq(function: &mut Function, events: &mut Events, call: &mut Call<'_>) -> Outcome {
    let Object { number } = arguments(function, call)?;
    if !events.has(number) {
        return Err(not_owned("EQ", number));
    }
    events.remove_eq(function, number);
    Ok(())
}

/// Processes can make these writes, so nothing here is a violation.
pub fn write_uar(function: &mut Function, events: &mut Events, address: u64, data: &[u8]) {
    let (uar, offset) = ((address / PAGE) as u32, address % PAGE);
    let doorbell = EqDoorbell::decode(data);
    let eqn = doorbell.eqn.into();
    let for_eq = data.len() == EqDoorbell::SIZE && matches!(offset, ARM_EQ | UPDATE_EQ);
    if !for_eq || events.uar(eqn) != Some(uar) {
        return function.monitor.stats.doorbells.ignored += 1;
    }
    events.set_eq_consumer(function, eqn, doorbell.consumer_index);
    if offset == ARM_EQ {
        events.arm_eq(function, eqn);
    }
}
