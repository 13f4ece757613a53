// SPDX-License-Identifier: GPL-2.0

//! The objects that Linux's driver makes in order to load: UARs, PDs, keys, counter sets and
//! event queues.

use super::{
    firmware::{page_list, Call},
    FIRST_UAR, PAGE,
};
use crate::{
    card::{
        commands::{not_owned, require, Outcome},
        eq::{Eq, EqRing},
        Card,
    },
    memory::{Denied, Memory},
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

    /// An entry of an EQ.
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
pub struct PagedRing {
    pages: Vec<u64>,
    page_size: u64,
    pub size: u32,
}

impl PagedRing {
    pub fn write(&self, memory: &Memory, index: u32, event: Eqe) -> Result<(), Denied> {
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
        memory.write(
            (page * PAGE).wrapping_add(offset % self.page_size),
            &event.encode(),
        )
    }
}

impl Card {
    /// Replies with the first of `numbers` that is not `taken`.
    fn grant(
        &self,
        call: &mut Call<'_>,
        mut numbers: Range<u32>,
        taken: impl Fn(u32) -> bool,
    ) -> Outcome<u32> {
        let number = numbers
            .find(|&number| !taken(number))
            .ok_or(Status::EXCEED_LIM)?;
        self.reply_inline(call, Object { number })?;
        Ok(number)
    }

    /// Takes the number that the command names out of a set.
    fn release(
        &mut self,
        call: &Call<'_>,
        kind: &str,
        set: fn(&mut Numbers) -> &mut BTreeSet<u32>,
    ) -> Outcome {
        let Object { number } = self.arguments(call)?;
        match set(&mut self.state.mlx5.objects).remove(&number) {
            true => Ok(()),
            false => Err(not_owned(kind, number)),
        }
    }

    pub(super) fn alloc_pd(&mut self, call: &mut Call<'_>) -> Outcome {
        let pds = &self.state.mlx5.objects.pds;
        let pd = self.grant(call, 0..1 << self.caps().log_max_pds, |pd| {
            pds.contains(&pd)
        })?;
        self.state.mlx5.objects.pds.insert(pd);
        Ok(())
    }

    pub(super) fn dealloc_pd(&mut self, call: &mut Call<'_>) -> Outcome {
        self.release(call, "PD", |objects| &mut objects.pds)
    }

    pub(super) fn alloc_uar(&mut self, call: &mut Call<'_>) -> Outcome {
        require!(
            self.caps().log_uar_page_size == 0,
            Parameter,
            BAD_PARAM,
            "the model has only UARs of 4 KiB"
        );
        let area = 1u64 << (20 + self.caps().log_uar_area_mib).min(63);
        let end = (self.profile.pci.register_bar_size().min(area) / PAGE) as u32;
        let uars = &self.state.mlx5.objects.uars;
        let uar = self.grant(call, FIRST_UAR..end, |uar| uars.contains(&uar))?;
        self.state.mlx5.objects.uars.insert(uar);
        Ok(())
    }

    pub(super) fn dealloc_uar(&mut self, call: &mut Call<'_>) -> Outcome {
        self.release(call, "UAR", |objects| &mut objects.uars)
    }

    pub(super) fn alloc_counter_set(&mut self, call: &mut Call<'_>) -> Outcome {
        // A number has 8 bits, and 0 stands for no set.
        let numbers = 1..1 + u32::from(self.caps().max_counter_sets.min(0xff));
        let sets = &self.state.mlx5.objects.counter_sets;
        let set = self.grant(call, numbers, |set| sets.contains(&set))?;
        self.state.mlx5.objects.counter_sets.insert(set);
        Ok(())
    }

    pub(super) fn dealloc_counter_set(&mut self, call: &mut Call<'_>) -> Outcome {
        self.release(call, "counter set", |objects| &mut objects.counter_sets)
    }

    pub(super) fn create_mkey(&mut self, call: &mut Call<'_>) -> Outcome {
        let CreateKey { pd, .. } = self.parse(call.payload(CreateKey::SIZE)?)?;
        let objects = &self.state.mlx5.objects;
        if !objects.pds.contains(&pd) {
            return Err(not_owned("PD", pd));
        }
        // An index has 24 bits.
        let indexes = FIRST_KEY..1 << self.caps().log_max_mkeys.min(24);
        let index = self.grant(call, indexes, |index| objects.keys.contains(&index))?;
        self.state.mlx5.objects.keys.insert(index);
        Ok(())
    }

    pub(super) fn destroy_mkey(&mut self, call: &mut Call<'_>) -> Outcome {
        self.release(call, "key", |objects| &mut objects.keys)
    }

    pub(super) fn create_eq(&mut self, call: &mut Call<'_>) -> Outcome {
        let context: CreateEq = self.parse(call.payload(CreateEq::SIZE)?)?;
        let CreateEq {
            log_size,
            uar,
            vector,
            ..
        } = context;
        let caps = self.caps();
        require!(
            (1..=caps.log_max_eq_size).contains(&log_size)
                && vector < self.profile.pci.msix_vectors,
            Parameter,
            BAD_PARAM,
            "an EQ of 2^{log_size} entries on vector {vector}"
        );
        if !self.state.mlx5.objects.uars.contains(&uar) {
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
        let eqn = self.grant(call, numbers, |eqn| self.state.events.has(eqn))?;
        let events = &mut self.state.events;
        events.add(eqn, Eq::new(EqRing::Paged(ring), uar, vector));
        events.route(context.events, Some(eqn));
        Ok(())
    }

    pub(super) fn destroy_eq(&mut self, call: &mut Call<'_>) -> Outcome {
        let Object { number } = self.arguments(call)?;
        if !self.state.events.has(number) {
            return Err(not_owned("EQ", number));
        }
        self.remove_eq(number);
        Ok(())
    }

    /// Processes can make these writes, so nothing here is a violation.
    pub(super) fn write_mlx5_uar(&mut self, address: u64, data: &[u8]) {
        let (uar, offset) = ((address / PAGE) as u32, address % PAGE);
        let doorbell = EqDoorbell::decode(data);
        let eqn = doorbell.eqn.into();
        let for_eq = data.len() == EqDoorbell::SIZE && matches!(offset, ARM_EQ | UPDATE_EQ);
        if !for_eq || self.state.events.uar(eqn) != Some(uar) {
            return self.stats.doorbells.ignored += 1;
        }
        self.set_eq_consumer(eqn, doorbell.consumer_index);
        if offset == ARM_EQ {
            self.arm_eq(eqn);
        }
    }
}
