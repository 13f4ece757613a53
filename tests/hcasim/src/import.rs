// SPDX-License-Identifier: GPL-2.0

//! Turns the `dump` that the driver shows in debugfs into a card profile.
//!
//! The first line of a dump has its version. Each other has a reply's name, the modifier that it
//! was asked with, and its bytes in hexadecimal.

use crate::profile::{Chip, Profile};
use anyhow::{bail, ensure, Context, Result};
use prm::{
    checked::Adapter,
    cmd::{FwVersion, QueryAdapter, TOPSPIN_SIGNATURE},
    connectx, infinihost,
    layout::{Field, Place},
    mad::{MlnxPortInfo, NodeInfo, PortInfo},
    Layout,
};
use std::{collections::HashMap, fmt::Write};

/// In a port's capability mask: a subnet manager runs on it.
const IS_SM: u32 = 1 << 1;

struct Dump(HashMap<(String, u32), Vec<u8>>);

impl Dump {
    fn parse(text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let mut lines = lines
            .map(|(line, number)| (Vec::from_iter(line.split_whitespace()), number))
            .filter(|(words, _)| !words.is_empty());
        match lines.next().unwrap_or_default().0[..] {
            ["rhca-dump", "1"] => {}
            ["rhca-dump", version] => bail!("a dump of version {version} needs a later hcasim"),
            _ => bail!("this is no dump: it does not start with `rhca-dump 1`"),
        }
        let reply = |words: &[&str]| match *words {
            [name, modifier, digits] => {
                Ok(((name.into(), modifier.parse()?), hex::decode(digits)?))
            }
            _ => bail!("it must have a name, a number and hexadecimal digits"),
        };
        let replies =
            lines.map(|(words, number)| reply(&words).with_context(|| format!("line {number}")));
        replies.collect::<Result<_>>().map(Self)
    }

    fn bytes(&self, name: &str, modifier: u32, size: usize) -> Result<&[u8]> {
        let bytes = self.0.get(&(name.to_owned(), modifier));
        let bytes = bytes.with_context(|| format!("the line `{name} {modifier}` is missing"))?;
        ensure!(
            bytes.len() == size,
            "the line `{name} {modifier}` has {} bytes, not {size}",
            bytes.len()
        );
        Ok(bytes)
    }

    fn get<L: Layout>(&self, name: &str, modifier: u32) -> Result<L> {
        self.bytes(name, modifier, L::SIZE).map(L::decode)
    }

    fn number(&self, name: &str, modifier: u32, size: usize) -> Result<u64> {
        let bytes = self.bytes(name, modifier, size)?.iter();
        Ok(bytes.fold(0, |sum, &byte| (sum << 8) | u64::from(byte)))
    }

    fn bar_size(&self, bar: u32) -> Result<u64> {
        self.number("BAR_SIZE", bar, 8)
    }
}

/// A profile in the making: its plain keys, and its sections.
#[derive(Default)]
struct Draft {
    keys: String,
    sections: String,
}

impl Draft {
    /// Adds a section with those fields of `layout` that are `wanted`.
    fn section<L: Layout>(
        &mut self,
        name: &str,
        layout: L,
        wanted: fn(&str) -> bool,
    ) -> Result<()> {
        let (bytes, out) = (layout.encode(), &mut self.sections);
        writeln!(out, "\n[{name}]")?;
        for &Field { name, place, .. } in L::FIELDS.iter().filter(|field| wanted(field.name)) {
            match (place, place.get(bytes.as_ref())) {
                (Place::Bytes { offset, len }, _) => {
                    writeln!(out, "{name} = {:?}", &bytes.as_ref()[offset..][..len])
                }
                (_, flag) if place.max() == 1 => writeln!(out, "{name} = {}", flag == 1),
                (_, small @ ..0x400) => writeln!(out, "{name} = {small}"),
                (_, number) if number >> 63 == 0 => writeln!(out, "{name} = {number:#x}"),
                (_, number) => writeln!(out, "{name} = \"{number:#x}\""),
            }?;
        }
        Ok(())
    }

    fn firmware(&mut self, reply: impl Layout, version: FwVersion) -> Result<()> {
        let (major, minor, subminor) = (version.major, version.minor, version.subminor);
        writeln!(self.keys, "fw_version = \"{major}.{minor}.{subminor}\"")?;
        self.section("query_fw", reply, |name| name != "version")?;
        Ok(writeln!(self.sections, "fw_pages = {}", version.fw_pages)?)
    }

    fn infinihost(&mut self, dump: &Dump, chip: Chip) -> Result<()> {
        let mut fw: infinihost::QueryFw = dump.get("QUERY_FW", 0)?;
        let (mut memory, mut firmware_kib) = (None, 0);
        if chip == Chip::Tavor {
            memory = Some(dump.get("QUERY_DDR", 0)?);
            firmware_kib = span(fw.fw_start_or_clear_int, fw.fw_end) >> 10;
            (fw.fw_start_or_clear_int, fw.fw_end) = (0, 0);
        }
        // The card gives bus addresses, and a profile has offsets.
        for (address, bar) in [
            (&mut fw.error_buffer, 0),
            (&mut fw.fw_start_or_clear_int, 0),
            (&mut fw.eq_arm_base, 0),
            (&mut fw.eq_set_ci_base, 0),
            (&mut fw.doorbell_base, 2),
        ] {
            *address &= dump.bar_size(bar)?.wrapping_sub(1);
        }
        self.firmware(fw, fw.version)?;
        if let Some(ddr) = memory.or(dump.get::<infinihost::QueryDdr>("ENABLE_LAM", 0).ok()) {
            writeln!(
                self.keys,
                "memory.size_mib = {}",
                span(ddr.start, ddr.end) >> 20
            )?;
            writeln!(self.keys, "memory.firmware_kib = {firmware_kib}")?;
            self.section("query_ddr", ddr, |name| !matches!(name, "start" | "end"))?;
        }
        let limits: infinihost::QueryDevLim = dump.get("QUERY_DEV_LIM", 0)?;
        self.section("query_dev_lim", limits, |_| true)
    }

    fn connectx(&mut self, dump: &Dump) -> Result<()> {
        let fw: connectx::QueryFw = dump.get("QUERY_FW", 0)?;
        self.firmware(fw, fw.version)?;
        let limits: connectx::QueryDevCap = dump.get("QUERY_DEV_LIM", 0)?;
        self.section("query_dev_cap", limits, |_| true)?;
        if limits.timestamps {
            let hca: connectx::InitHca = dump.get("QUERY_HCA", 0)?;
            writeln!(self.keys, "clock_mhz = {}", hca.core_clock_mhz)?;
        }
        for (port, section) in (1..=limits.num_ports).zip(["query_port", "query_port2"]) {
            let reply: connectx::QueryPort = dump.get("QUERY_PORT", port.into())?;
            self.section(section, reply, |name| {
                !matches!(name, "mac" | "link_up" | "autonegotiated")
            })?;
        }
        let speeds: MlnxPortInfo = dump.get("MLNX_PORT_INFO", 1)?;
        self.section("mlnx_port_info", speeds, |name| {
            name.starts_with("link_speed")
        })
    }

    /// What all cards have. Only named fields are taken, so no GUID or serial number is.
    fn identity(&mut self, dump: &Dump) -> Result<()> {
        let adapter: QueryAdapter = dump.get("QUERY_ADAPTER", 0)?;
        let checked = Adapter::new(&adapter);
        writeln!(
            self.keys,
            "board_id = {:?}",
            String::from_iter(checked.board_id())
        )?;
        writeln!(
            self.keys,
            "topspin = {}",
            adapter.signature1 == TOPSPIN_SIGNATURE
        )?;
        self.section("query_adapter", adapter, |name| {
            matches!(name, "vendor_id" | "device_id" | "revision_id" | "inta_pin")
        })?;
        self.section("node_info", dump.get::<NodeInfo>("NODE_INFO", 0)?, |name| {
            matches!(name, "vendor_id" | "device_id" | "revision")
        })?;
        let mut port: PortInfo = dump.get("PORT_INFO", 1)?;
        port.capability_mask &= !IS_SM;
        self.section("port_info", port, |name| {
            let kinds = ["capability_mask", "_supported", "_active", "vl_arbitration"];
            kinds.iter().any(|kind| name.contains(kind))
        })
    }
}

fn span(first: u64, last: u64) -> u64 {
    last.wrapping_sub(first).wrapping_add(1)
}

/// The profile of the card that gave `dump`.
pub fn profile(dump: &str) -> Result<String> {
    let dump = Dump::parse(dump)?;
    let device = dump.number("PCI_DEVICE", 0, 2)?;
    let base = match device {
        0x5a44 => "tavor",
        0x6278 => "arbel-compat",
        0x6282 => "arbel",
        0x6274 | 0x5e8c => "sinai",
        0x1003 => "connectx3",
        0x1007 => "connectx3-pro",
        _ => "connectx2",
    };
    let mut draft = Draft::default();
    writeln!(
        draft.sections,
        "\n[pci]\ndevice = {device:#x}\nrevision = {:#x}\nuar_bar_mib = {}\nmemory_bar = {}",
        dump.number("PCI_REVISION", 0, 1)?,
        dump.bar_size(2)? >> 20,
        dump.bar_size(4)? > 0
    )?;
    match Profile::load(base)?.chip {
        Chip::Connectx => draft.connectx(&dump),
        chip => draft.infinihost(&dump, chip),
    }?;
    draft.identity(&dump)?;
    let text = format!(
        "# Made from a card's replies by `hcasim import`. What they do not say is the base's.\n\
         base = \"{base}\"\n{}{}",
        draft.keys, draft.sections
    );
    Profile::parse(base, &text).context("the model cannot play this card")?;
    Ok(text)
}
