// SPDX-License-Identifier: GPL-2.0

//! A UAR: a page of BAR 0 that has doorbells and BlueFlame registers.

use super::{object::Objects, Capabilities, Kind, Mlx5, Object, SEGMENT_SIZE};
use crate::{pci::REGISTER_BAR, prelude::*, queue::Doorbells};
use kext::io::Registers;
use prm::mlx5 as hw;

const UAR_SIZE: u64 = 1 << hw::PAGE_SHIFT;

pub(crate) struct Uar {
    object: Object,
    /// Where it lies in BAR 0. The rest of its page of the host comes with it.
    pub(crate) offset: u64,
}

impl Uar {
    pub(super) fn new(objects: &Arc<Objects>, caps: &Capabilities) -> Result<Self> {
        let (card, object) = (objects.engine.card(), objects.alloc(Kind::Uar)?);
        let stride = match caps.general.uar_4k {
            true => UAR_SIZE,
            false => PAGE_SIZE as u64,
        };
        let offset = u64::from(object.number) * stride;

        // A process that had the initialisation segment could give the firmware commands.
        let usable = SEGMENT_SIZE..card.function.bar(REGISTER_BAR).size;
        if !usable.contains(&offset) || offset % PAGE_SIZE as u64 != 0 {
            card.warn_ratelimited(format_args!("unusable UAR {:#x}", object.number));
            return Err(EIO);
        }
        Ok(Self { object, offset })
    }

    /// Its number. The other UARs of its page have the numbers that follow.
    pub(crate) fn number(&self) -> u32 {
        self.object.number
    }

    pub(super) fn map(&self) -> Result<Doorbells> {
        let state = &self.object.engine().state;
        let uar = Registers::map(&state.card.function, REGISTER_BAR, self.offset, UAR_SIZE)?;
        Ok(Doorbells::new(uar, state))
    }
}

impl Mlx5 {
    pub(crate) fn alloc_uar(&self) -> Result<Uar> {
        Uar::new(&self.objects, &self.caps)
    }
}
