// SPDX-License-Identifier: GPL-2.0

//! Card profiles: what a card reports about itself, as TOML.

mod mlx5;

use crate::pci::Pci;
use anyhow::{anyhow, bail, ensure, Context, Result};
use prm::{
    cmd::{FwVersion, QueryAdapter, TOPSPIN_SIGNATURE},
    connectx, infinihost,
    layout::{Field, Place},
    mad::{MlnxPortInfo, NodeInfo, PortInfo},
    Layout,
};
use serde::{de::IgnoredAny, Deserialize, Serialize};
use std::{collections::BTreeMap, fs, path::Path};
use toml::{Spanned, Table, Value};

macro_rules! shipped {
    ($($folder:literal: [$($name:literal),*]),*) => {
        &[$($(($name, include_str!(concat!("../", $folder, "/", $name, ".toml"))),)*)*]
    };
}

/// The names and texts of the shipped profiles.
pub const SHIPPED: &[(&str, &str)] = shipped! {
    "profiles": [
        "tavor", "arbel-compat", "arbel", "sinai", "connectx2", "connectx3", "connectx3-pro",
        "connectx2-en", "connectx3-en", "connectx3-pro-en", "connectx3-vpi",
        "connectx4", "connectx5", "connectx5-ib"
    ],
    "profiles/variants": [
        "tavor-hidden", "tavor-hidden-mismatch", "tavor-topspin", "tavor-ddr-error", "arbel-lam",
        "sinai-absurd-limit",
        "sinai-split-doorbell", "connectx3-private-clock", "connectx3-dual", "connectx3-diagnostics",
        "connectx3-secure", "connectx2-roce", "tavor-no-inta",
        "sinai-mask2", "connectx3-mask2",
        "connectx5-no-swp", "connectx5-swp-csum", "connectx5-swp-off", "connectx5-no-offloads",
        "connectx5-ib-no-virt"
    ]
};

/// The most ports that a card can have cabled. Firmware may report more.
const MAX_PORTS: u8 = 2;
const MAX_MEMORY_MIB: u32 = 2048;

/// The families, which differ in their registers and commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    InfiniHost,
    ConnectX,
    Mlx5,
}

/// The three kinds of chip, which differ in their queue formats and in where contexts live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    Tavor,
    Memfree,
    Connectx,
}

/// A profile's `chip`.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ChipName {
    Tavor,
    Memfree,
    Connectx,
    Mlx5,
}

impl ChipName {
    fn meaning(self) -> (Family, Chip) {
        match self {
            Self::Tavor => (Family::InfiniHost, Chip::Tavor),
            Self::Memfree => (Family::InfiniHost, Chip::Memfree),
            Self::Connectx => (Family::ConnectX, Chip::Connectx),
            // Where the transport does not ask for the family, mlx5 works as ConnectX does.
            Self::Mlx5 => (Family::Mlx5, Chip::Connectx),
        }
    }
}

/// The keys that only some families have.
const OWN_KEYS: &[(&[Family], &str)] = &[
    (&[Family::InfiniHost], "query_dev_lim query_ddr"),
    (&[Family::ConnectX], "mad_demux query_dev_cap query_port query_port2"),
    (
        &[Family::InfiniHost, Family::ConnectX],
        "topspin clock_mhz clock_mhz_after_init_port mad_delay_us memory ddr_error query_fw",
    ),
    (
        &[Family::Mlx5],
        "revision command_queue query_issi firmware_pages hca_cap atomic_cap ethernet_cap nic_vport \
         port_speed port_errors vport_counters queue_counters",
    ),
];

/// Memory on the card.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AttachedMemory {
    pub size_mib: u32,
    /// What Tavor firmware takes, at the top.
    pub firmware_kib: u32,
}

impl AttachedMemory {
    pub fn bytes(&self) -> u64 {
        u64::from(self.size_mib) << 20
    }
}

/// A profile as it is written. Each [`Table`] sets fields of the layout that it is named after.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    #[serde(rename = "base")]
    _base: Option<String>,
    chip: ChipName,
    fw_version: String,
    board_id: String,
    description: String,
    #[serde(default)]
    topspin: bool,
    #[serde(default)]
    clock_mhz: u16,
    clock_mhz_after_init_port: Option<u16>,
    #[serde(default)]
    command_delay_us: u32,
    mad_delay_us: Option<u32>,
    pma_capability_mask: Option<u16>,
    #[serde(default)]
    pma_capability_mask2: u32,
    pci: Pci,
    #[serde(default)]
    memory: AttachedMemory,
    ddr_error: Option<Table>,
    query_fw: Option<Table>,
    query_adapter: Option<Table>,
    query_ddr: Option<Table>,
    query_dev_lim: Option<Table>,
    query_dev_cap: Option<Table>,
    query_port: Option<Table>,
    query_port2: Option<Table>,
    node_info: Option<Table>,
    port_info: Option<Table>,
    mlnx_port_info: Option<Table>,
    mad_demux: Option<Table>,
    revision: Option<Table>,
    command_queue: Option<Table>,
    query_issi: Option<Table>,
    firmware_pages: Option<mlx5::FirmwarePages>,
    hca_cap: Option<Table>,
    atomic_cap: Option<Table>,
    ethernet_cap: Option<Table>,
    nic_vport: Option<Table>,
    port_speed: Option<Table>,
    port_errors: Option<Table>,
    vport_counters: Option<Table>,
    queue_counters: Option<Table>,
}

/// Everything that is fixed about a card. The other families' replies are all zero.
#[derive(Clone, Debug)]
pub struct Profile {
    pub name: String,
    pub family: Family,
    pub chip: Chip,
    pub description: String,
    pub pci: Pci,
    pub memory: AttachedMemory,
    pub clock_mhz: u16,
    pub clock_mhz_after_init_port: u16,
    /// The longest that firmware takes over a command.
    pub command_delay_us: u32,
    /// The same for MAD_IFC.
    pub mad_delay_us: u32,
    pub pma_capability_mask: u16,
    pub pma_capability_mask2: u32,
    pub ddr_error: Option<infinihost::DdrError>,
    pub adapter: QueryAdapter,
    pub ddr: infinihost::QueryDdr,
    /// Its addresses are offsets; the card adds its BARs.
    pub infinihost_fw: infinihost::QueryFw,
    pub dev_lim: infinihost::QueryDevLim,
    pub connectx_fw: connectx::QueryFw,
    pub dev_cap: connectx::QueryDevCap,
    pub query_port: [connectx::QueryPort; MAX_PORTS as usize],
    pub node_info: NodeInfo,
    pub port_info: PortInfo,
    pub mlnx_port_info: MlnxPortInfo,
    /// The GUID and the LID of each port, where a topology gives them. Otherwise 0.
    pub port_addresses: [(u64, u16); MAX_PORTS as usize],
    pub mad_demux: connectx::MadDemux,
    pub mlx5: mlx5::Mlx5,
}

/// A limit that InfiniHost and ConnectX report under one name.
macro_rules! limit {
    ($profile:expr, $field:ident) => {
        match $profile.chip {
            $crate::profile::Chip::Connectx => u64::from($profile.dev_cap.$field),
            _ => u64::from($profile.dev_lim.$field),
        }
    };
}
pub(crate) use limit;

/// A part of QUERY_FW's reply that InfiniHost and ConnectX have under one name.
macro_rules! firmware {
    ($profile:expr, $field:ident) => {
        match $profile.chip {
            $crate::profile::Chip::Connectx => $profile.connectx_fw.$field,
            _ => $profile.infinihost_fw.$field,
        }
    };
}
pub(crate) use firmware;

impl Profile {
    /// Loads a shipped profile by name, or a file.
    pub fn load(card: &str) -> Result<Self> {
        let path = Path::new(card);
        if let Ok(text) = shipped_text(card) {
            return Self::parse(card, text);
        }
        ensure!(
            path.exists(),
            "unknown card `{card}`: give a profile file or one of {}",
            shipped_names()
        );
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let text = fs::read_to_string(path).with_context(|| card.to_owned())?;
        Self::parse(&name, &text).with_context(|| card.to_owned())
    }

    /// Reads a profile's text.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        Self::check(name, text).map_err(|error| match line_of(text, &format!("{error:#}")) {
            Some(line) => error.context(format!("line {line}")),
            None => error,
        })
    }

    fn check(name: &str, text: &str) -> Result<Self> {
        let table = with_bases(text)?;
        let text: Text = table
            .clone()
            .try_into()
            .map_err(|error: toml::de::Error| anyhow!(one_line(&error.to_string())))?;
        let (family, chip) = text.chip.meaning();
        let foreign = OWN_KEYS
            .iter()
            .filter(|(owners, _)| !owners.contains(&family));
        let mut foreign = foreign.flat_map(|(_, keys)| keys.split(' '));
        if let Some(key) = foreign.find(|key| table.contains_key(*key)) {
            bail!("`{key}` is for another chip family; the limits are in `query_dev_lim` on InfiniHost, in `query_dev_cap` and `query_port` on ConnectX, and with the clock in `hca_cap` on mlx5");
        }
        text.pci.check()?;
        ensure!(
            (text.pci.uar_bar_mib == 0) == (family == Family::Mlx5),
            "`pci.uar_bar_mib` must be 0 on mlx5, and on no other chip"
        );
        let size = text.memory.size_mib;
        ensure!(
            size <= MAX_MEMORY_MIB && (size.is_power_of_two() || size == 0),
            "`memory.size_mib` must be 0 or a power of two up to {MAX_MEMORY_MIB}"
        );
        ensure!(
            size > 0 || !(text.pci.memory_bar || chip == Chip::Tavor),
            "`memory.size_mib` must not be 0 with `pci.memory_bar` or a Tavor"
        );
        ensure!(
            u64::from(text.memory.firmware_kib) << 10 <= text.memory.bytes(),
            "`memory.firmware_kib` is more than `memory.size_mib`"
        );
        ensure!(
            text.pma_capability_mask2 >> 27 == 0,
            "`pma_capability_mask2` has 27 bits"
        );

        let mut fw = text.query_fw.clone().unwrap_or_default();
        let pages = fw.remove("fw_pages");
        let pages = pages.map(|pages| Table::from_iter([("fw_pages".into(), pages)]));
        let version = fill("query_fw", &pages, parse_version(&text.fw_version)?)?;
        let (mut infinihost_fw, mut connectx_fw) = Default::default();
        if family == Family::ConnectX {
            let start = connectx::QueryFw {
                version,
                ..connectx_fw
            };
            connectx_fw = fill("query_fw", &Some(fw), start)?;
        } else {
            let start = infinihost::QueryFw {
                version,
                ..infinihost_fw
            };
            infinihost_fw = fill("query_fw", &Some(fw), start)?;
        }
        let port = fill("query_port", &text.query_port, Default::default())?;
        let ddr_error = fill("ddr_error", &text.ddr_error, Default::default())?;
        let (mut adapter, mut mlx5) = Default::default();
        match family {
            Family::Mlx5 => mlx5 = mlx5::Mlx5::new(&text, version)?,
            _ => adapter = fill("query_adapter", &text.query_adapter, board(&text)?)?,
        }

        Ok(Self {
            name: name.into(),
            family,
            chip,
            memory: text.memory,
            clock_mhz: text.clock_mhz,
            clock_mhz_after_init_port: text.clock_mhz_after_init_port.unwrap_or(text.clock_mhz),
            command_delay_us: text.command_delay_us,
            mad_delay_us: text.mad_delay_us.unwrap_or(1500),
            pma_capability_mask: text
                .pma_capability_mask
                .unwrap_or(prm::mad::EXTENDED_COUNTERS),
            pma_capability_mask2: text.pma_capability_mask2,
            ddr_error: text.ddr_error.is_some().then_some(ddr_error),
            adapter,
            mlx5,
            ddr: fill("query_ddr", &text.query_ddr, Default::default())?,
            infinihost_fw,
            dev_lim: fill("query_dev_lim", &text.query_dev_lim, Default::default())?,
            connectx_fw,
            dev_cap: fill("query_dev_cap", &text.query_dev_cap, Default::default())?,
            query_port: [port, fill("query_port2", &text.query_port2, port)?],
            node_info: fill("node_info", &text.node_info, crate::agent::node_info())?,
            port_info: fill("port_info", &text.port_info, crate::agent::port_info())?,
            mlnx_port_info: fill("mlnx_port_info", &text.mlnx_port_info, Default::default())?,
            port_addresses: Default::default(),
            mad_demux: fill("mad_demux", &text.mad_demux, Default::default())?,
            description: text.description,
            pci: text.pci,
        })
    }

    /// The number of ports that are cabled to the switch.
    pub fn ports(&self) -> u8 {
        match self.family {
            // Each port of an mlx5 card is a PCI function of its own.
            Family::Mlx5 if self.mlx5.is_infiniband() => self.mlx5.hca_cap.num_ports.min(1),
            _ => (limit!(self, num_ports) as u8).min(MAX_PORTS),
        }
    }

    /// The node GUID, or 0 if the profile leaves it to the card.
    pub fn node_guid(&self) -> u64 {
        match self.family {
            Family::Mlx5 if self.mlx5.nic_vport.node_guid != 0 => self.mlx5.nic_vport.node_guid,
            _ => self.node_info.node_guid,
        }
    }
}

/// The text of a shipped profile.
pub fn shipped_text(name: &str) -> Result<&'static str> {
    let text = SHIPPED
        .iter()
        .find(|(n, _)| *n == name)
        .map(|(_, text)| *text);
    text.with_context(|| format!("unknown card `{name}`: the choices are {}", shipped_names()))
}

fn shipped_names() -> String {
    Vec::from_iter(SHIPPED.iter().map(|(name, _)| *name)).join(", ")
}

fn one_line(message: &str) -> String {
    Vec::from_iter(message.lines()).join(" ")
}

/// The line of `text` that sets the key which `message` names first.
fn line_of(text: &str, message: &str) -> Option<usize> {
    type Keys = BTreeMap<Spanned<String>, Inner>;
    /// A section's keys. Any other value has none.
    struct Inner(Vec<Spanned<String>>);
    impl<'de> Deserialize<'de> for Inner {
        fn deserialize<D: serde::Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
            let keys = BTreeMap::<Spanned<String>, IgnoredAny>::deserialize(value);
            Ok(Self(keys.unwrap_or_default().into_keys().collect()))
        }
    }

    let mut starts = BTreeMap::new();
    for (section, Inner(keys)) in toml::from_str::<Keys>(text).ok()? {
        for key in keys {
            starts.insert(
                format!("{}.{}", section.get_ref(), key.get_ref()),
                key.span().start,
            );
            // serde names an unknown key without its section.
            starts
                .entry(key.get_ref().clone())
                .or_insert(key.span().start);
        }
        starts.insert(section.get_ref().clone(), section.span().start);
    }
    let mut named = message.split('`').skip(1).step_by(2);
    let start = named.find_map(|key| starts.get(key))?;
    Some(text.get(..*start)?.matches('\n').count() + 1)
}

/// Parses `text`, and lays it over the shipped profile that it names as its base.
fn with_bases(text: &str) -> Result<Table> {
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.unwrap_or_default().matches('\n').count() + 1;
        // Escaped, so that a stray carriage return or no-break space shows.
        let shown = String::from_iter(
            text.lines()
                .nth(line - 1)
                .unwrap_or_default()
                .chars()
                .take(60),
        );
        anyhow!(
            "line {line} is not TOML: {shown:?} {}",
            one_line(error.message())
        )
    })?;
    let Some(base) = table.get("base") else {
        return Ok(table);
    };
    let name = base
        .as_str()
        .context("`base` must be a card's name, in quotes")?;
    let mut merged = with_bases(shipped_text(name).context("`base`")?)?;
    for (key, value) in table {
        match (merged.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => below.extend(above),
            (_, value) => drop(merged.insert(key, value)),
        }
    }
    Ok(merged)
}

fn parse_version(text: &str) -> Result<FwVersion> {
    let numbers: Result<Vec<u16>, _> = text.split('.').map(str::parse).collect();
    let Ok(&[major, minor, subminor]) = numbers.as_deref() else {
        bail!(
            "`fw_version` must be three numbers below 65536, such as \"2.42.5000\", not \"{text}\""
        );
    };
    Ok(FwVersion {
        fw_pages: 0,
        major,
        minor,
        subminor,
    })
}

/// A board id in a field of `N` bytes.
fn padded<const N: usize>(board_id: &str) -> Result<[u8; N]> {
    let mut field = [0; N];
    field
        .get_mut(..board_id.len())
        .with_context(|| format!("`board_id` has room for {N} bytes"))?
        .copy_from_slice(board_id.as_bytes());
    Ok(field)
}

/// QUERY_ADAPTER's reply with only the board id in it.
fn board(text: &Text) -> Result<QueryAdapter> {
    let mut adapter = QueryAdapter::default();
    if text.topspin {
        adapter.topspin_board_id = padded(&text.board_id)?;
        adapter.signature1 = TOPSPIN_SIGNATURE;
        adapter.board_id[14..].copy_from_slice(&TOPSPIN_SIGNATURE.to_be_bytes());
    } else {
        adapter.board_id = padded(&text.board_id)?;
        adapter.board_id.chunks_mut(4).for_each(<[u8]>::reverse);
    }
    Ok(adapter)
}

/// Sets the fields of `start` that `table` names.
fn fill<L: Layout>(section: &str, table: &Option<Table>, start: L) -> Result<L> {
    let mut bytes = start.encode();
    for (key, value) in table.iter().flatten() {
        let Some(field) = L::FIELDS.iter().find(|field| field.name == key) else {
            let names = Vec::from_iter(L::FIELDS.iter().map(|field| field.name));
            bail!(
                "unknown key `{section}.{key}`: the choices are {}",
                names.join(", ")
            );
        };
        set(field, bytes.as_mut(), value).with_context(|| format!("`{section}.{key}`"))?;
    }
    Ok(L::decode(bytes.as_ref()))
}

fn set(field: &Field, bytes: &mut [u8], value: &Value) -> Result<()> {
    if let Place::Bytes { offset, len } = field.place {
        let new = value.clone().try_into::<Vec<u8>>().ok();
        let new = new.filter(|new| new.len() == len);
        let new = new.with_context(|| format!("must be an array of {len} bytes"))?;
        bytes[offset..offset + len].copy_from_slice(&new);
        return Ok(());
    }
    let number = match value {
        Value::Boolean(flag) => Some(u64::from(*flag)),
        Value::Integer(number) => u64::try_from(*number).ok(),
        // TOML's integers end at 63 bits.
        Value::String(text) => text
            .strip_prefix("0x")
            .and_then(|digits| u64::from_str_radix(digits, 16).ok()),
        _ => None,
    };
    let max = field.place.max();
    let number = number.filter(|&number| number <= max);
    let number = number.with_context(|| match max {
        1 => "must be true or false".into(),
        _ => format!("must be a number from 0 to {max:#x}, in quotes only if it starts with 0x"),
    })?;
    field.place.set(bytes, number);
    Ok(())
}
