// SPDX-License-Identifier: GPL-2.0

//! Owns context memory: attached memory on Tavor, and host pages (ICM) on the other chips.

use super::{
    mkeys::{self, Mkeys},
    placement::{Kind, Placement},
    protection::Regions,
};
use crate::{
    card::outcome::{require, Outcome},
    memory::{Denied, Memory},
    profile::{Chip, Family, Profile},
    recorder::Recorder,
};
use prm::{cmd::MapEntry, infinihost::DoorbellRecord, Layout};
use rustc_hash::FxHashMap;
use std::ops::Range;

pub const PAGE: u64 = 1 << prm::cmd::ICM_PAGE_SHIFT;

pub struct Tables {
    pub family: Family,
    pub chip: Chip,
    pub memory: Memory,
    pub recorder: Recorder,
    pub placement: Placement,
    pub regions: Regions,
    /// What mlx5 has in place of the MPT and the MTT.
    pub mkeys: Mkeys,
    /// The L_Key that stands for bus addresses. InfiniHost has none.
    pub reserved_lkey: u32,
    /// Where attached memory lies on the bus.
    pub attached_base: u64,
    attached: Vec<u8>,
    /// The bus address of each page of ICM.
    icm: FxHashMap<u64, u64>,
    /// The number of live contexts in each page.
    in_use: FxHashMap<u64, u32>,
}

fn range(offset: u64, len: usize) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    Some(start..start.checked_add(len)?)
}

impl Tables {
    pub fn new(profile: &Profile, memory: Memory, recorder: Recorder) -> Self {
        let (placement, reserved_lkey) = match profile.family {
            Family::Mlx5 => (Placement::without_tables(profile), mkeys::RESERVED_LKEY),
            _ => (Placement::default(), profile.dev_cap.reserved_lkey),
        };
        Self {
            family: profile.family,
            chip: profile.chip,
            memory,
            recorder,
            placement,
            regions: Regions::default(),
            mkeys: Mkeys::default(),
            reserved_lkey,
            attached_base: 0,
            attached: vec![0; profile.memory.bytes() as usize],
            icm: FxHashMap::default(),
            in_use: FxHashMap::default(),
        }
    }

    pub fn attached(&self, offset: u64, len: usize) -> Option<&[u8]> {
        self.attached.get(range(offset, len)?)
    }

    pub fn attached_mut(&mut self, offset: u64, len: usize) -> Option<&mut [u8]> {
        self.attached.get_mut(range(offset, len)?)
    }

    /// Reads from the bus, where a Tavor also finds its own memory.
    pub fn read_bus(&self, address: u64, data: &mut [u8]) -> Result<(), Denied> {
        match self.chip {
            Chip::Tavor if self.read_context(address, data).is_ok() => Ok(()),
            _ => self.memory.read(address, data),
        }
    }

    /// The bus address of a place in ICM. No context crosses a page.
    fn locate(&self, address: u64) -> Result<u64, Denied> {
        Ok(self.icm.get(&(address / PAGE)).ok_or(Denied)? + address % PAGE)
    }

    pub fn read_context(&self, address: u64, data: &mut [u8]) -> Result<(), Denied> {
        if self.chip != Chip::Tavor {
            return self.memory.read(self.locate(address)?, data);
        }
        let bytes = self.attached(address.wrapping_sub(self.attached_base), data.len());
        data.copy_from_slice(bytes.ok_or(Denied)?);
        Ok(())
    }

    pub fn write_context(&mut self, address: u64, data: &[u8]) -> Result<(), Denied> {
        if self.chip != Chip::Tavor {
            return self.memory.write(self.locate(address)?, data);
        }
        let bytes = self.attached_mut(address.wrapping_sub(self.attached_base), data.len());
        bytes.ok_or(Denied)?.copy_from_slice(data);
        Ok(())
    }

    /// Requires that the card has memory at `address`, where `what` lies.
    pub fn require_mapped(&self, address: u64, what: impl std::fmt::Display) -> Outcome {
        require!(
            self.read_context(address, &mut [0]).is_ok(),
            UnmappedIcm,
            ICM_ERROR,
            "{what} is at {address:#x}, where the card has no memory"
        );
        Ok(())
    }

    /// The address of a mem-free doorbell record, which the card must have memory for.
    pub fn record_address(&self, uar: u32, index: u32) -> Outcome<u64> {
        let (base, size) = self.placement.records;
        let offset = u64::from(index) * DoorbellRecord::SIZE as u64;
        require!(
            offset < size,
            Parameter,
            BAD_PARAM,
            "doorbell record {index} is past its UAR's {size} bytes"
        );
        let address = base.wrapping_add(u64::from(uar) * size + offset);
        self.require_mapped(
            address,
            format_args!("doorbell record {index} of UAR {uar}"),
        )?;
        Ok(address)
    }

    pub fn record(&self, address: u64) -> Result<DoorbellRecord, Denied> {
        let mut bytes = [0; DoorbellRecord::SIZE];
        self.read_context(address, &mut bytes)?;
        let record = DoorbellRecord::decode(&bytes);
        self.recorder.note("record", record.kind, &bytes);
        Ok(record)
    }

    pub fn icm_pages(&self) -> u64 {
        self.icm.len() as u64
    }

    /// A page may be mapped anew, as ib_mthca does with a page of doorbell records.
    pub fn map_icm(&mut self, block: &MapEntry) -> Outcome {
        let first = block.icm_address / PAGE;
        let pages = 0..1u64 << block.log_pages;
        require!(
            block.icm_address % PAGE == 0,
            Parameter,
            BAD_PARAM,
            "{:#x} is not the start of a page",
            block.icm_address
        );
        require!(
            !pages
                .clone()
                .any(|page| self.in_use.contains_key(&(first + page))),
            IcmInUse,
            RESOURCE_BUSY,
            "a live context is in the memory at {:#x}",
            block.icm_address
        );
        self.icm
            .extend(pages.map(|page| (first + page, (block.page + page) * PAGE)));
        Ok(())
    }

    /// Pages of the range that are not mapped are passed over, as the C drivers expect.
    pub fn unmap_icm(&mut self, address: u64, count: u64) -> Outcome {
        require!(
            address % PAGE == 0 && count <= 1 << 24,
            Parameter,
            BAD_PARAM,
            "{count} pages at {address:#x}"
        );
        let pages = address / PAGE..address / PAGE + count;
        let busy = pages.clone().find(|page| self.in_use.contains_key(page));
        for page in pages {
            self.icm.remove(&page);
        }
        require!(
            busy.is_none(),
            IcmInUse,
            RESOURCE_BUSY,
            "a live context is in the page at {:#x}",
            busy.unwrap_or(0) * PAGE
        );
        Ok(())
    }

    pub fn forget_icm(&mut self) {
        self.icm.clear();
    }

    /// Takes INIT_HCA's tables. The contexts that firmware keeps must have memory by now. So must
    /// the whole multicast table, which firmware clears.
    pub fn place(&mut self, placement: Placement) -> Outcome {
        self.record_icm(&placement);
        for table in &placement.tables {
            let entries = match table.name {
                "QP" | "CQ" | "EQ" | "MPT" => placement.reserved(table.kind).max(1),
                "multicast" => placement.count(table.kind),
                _ => continue,
            };
            let per_page = (PAGE / table.entry.max(1)).max(1) as usize;
            for index in (0..entries).step_by(per_page).chain([entries - 1]) {
                self.require_mapped(
                    table.address(index),
                    format_args!("entry {index:#x} of the {} table", table.name),
                )?;
            }
        }
        self.placement = placement;
        Ok(())
    }

    pub fn close(&mut self) {
        self.placement = Placement::default();
        self.regions = Regions::default();
        self.in_use.clear();
    }

    /// The index of an object that the driver may use, and whose contexts all have memory.
    pub fn usable(&self, kind: Kind, number: u32) -> Outcome<u32> {
        let index = self.placement.index(kind, number);
        // Only QPs and CQs have spare bits in their numbers.
        require!(
            index == number || matches!(kind, Kind::Qp | Kind::Cq),
            Parameter,
            BAD_INDEX,
            "{kind:?} {number:#x} is past its table"
        );
        require!(
            index >= self.placement.reserved(kind),
            Parameter,
            BAD_RESOURCE,
            "{kind:?} {number:#x} is firmware's"
        );
        for table in self
            .placement
            .tables
            .iter()
            .filter(|table| table.kind == kind)
        {
            self.require_mapped(
                table.address(index),
                format_args!("the {} context of {kind:?} {number:#x}", table.name),
            )?;
        }
        Ok(index)
    }

    /// Notes that an object's contexts have come into use, or gone out of it.
    pub fn set_live(&mut self, kind: Kind, index: u32, live: bool) {
        for table in self
            .placement
            .tables
            .iter()
            .filter(|table| table.kind == kind)
        {
            let page = table.address(index) / PAGE;
            let count = self.in_use.entry(page).or_default();
            *count = if live {
                *count + 1
            } else {
                count.saturating_sub(1)
            };
            if *count == 0 {
                self.in_use.remove(&page);
            }
        }
    }

    /// Records how many pages of each table are mapped from its start on, and how many it has.
    /// INIT_HCA does not give the MTT's size, so that is 0.
    pub fn record_icm(&self, placement: &Placement) {
        if !self.recorder.is_on() || self.chip == Chip::Tavor || placement.tables.is_empty() {
            return;
        }
        let note = |name: &str, base: u64, pages: Option<u64>| {
            let is_mapped = |page: &u64| {
                let address = base.wrapping_add(page * PAGE);
                self.read_context(address, &mut [0]).is_ok()
            };
            let mapped = (0..pages.unwrap_or(u64::MAX)).take_while(is_mapped).count();
            let words = [mapped as u32, pages.unwrap_or(0) as u32].map(u32::to_be_bytes);
            self.recorder
                .note("icm", name.replace(' ', "-"), &words.concat());
        };
        for table in &placement.tables {
            let count = u64::from(placement.count(table.kind));
            let name = format!("{:?}/{}", table.kind, table.name);
            note(
                &name,
                table.base,
                Some((count * table.entry).div_ceil(PAGE)),
            );
        }
        note("MTT", placement.mtt_base, None);
    }
}
