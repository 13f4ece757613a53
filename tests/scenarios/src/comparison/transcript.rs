// SPDX-License-Identifier: GPL-2.0

//! One card's records, step by step, sorted into kinds.
//!
//! A transcript has the line `card NAME`, and for each step `step NAME` and the model's records
//! without their first word.

use super::normalise::{self, ethernet, Normaliser};
use anyhow::{bail, Context, Result};
use prm::{checked::Format, cmd::Opcode, mad::MadHeader, mlx5, regs, Layout};

/// In these steps only the kernel posts and polls. In others a process's library may, or a subnet
/// manager may send packets at any time, so there the queues' records are left out.
const QUIET_STEPS: [&str; 5] = ["probe", "remove", "special", "requests", "frames"];

/// How many of these a driver sends follows from the sizes that it chooses, from what it caches or
/// from timing. So they cannot be paired.
const UNPAIRED: [&str; 15] = [
    "MAP_FA",
    "MAP_ICM_AUX",
    "MAP_ICM",
    "UNMAP_ICM",
    "MANAGE_PAGES",
    "WRITE_MTT",
    "SW2HW_EQ",
    "HW2SW_EQ",
    "CREATE_EQ",
    "DESTROY_EQ",
    "MAD_IFC",
    "QUERY_",
    "READ_",
    "ACCESS_REG",
    "DIAG_RPRT",
];

/// A driver sends these from a timer, so they have no count and no place in an order.
const PERIODIC: [&str; 3] = ["DUMP_ETH_STATS", "QUERY_IF_STAT", "SENSE_PORT"];

/// An interface sends these in the background too, so after its probe they have no place in an order.
const BACKGROUND: [&str; 5] = [
    "QUERY_PORT",
    "MAP_ICM",
    "MODIFY_CQ",
    "SET_VLAN_FLTR",
    "SET_PORT VLAN_TABLE",
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    /// What messages and the allowed differences call it, such as `INIT_HCA's mailbox`.
    pub kind: String,
    pub bytes: Vec<u8>,
    /// Both drivers send as many in each step.
    pub pairs: bool,
    /// It has a place in the order of a probe or a removal.
    pub is_command: bool,
}

impl Record {
    /// The big-endian word at `offset`. Past the end there are zeros.
    pub fn word(&self, offset: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|byte| {
            *self.bytes.get(offset + byte).unwrap_or(&0)
        }))
    }
}

pub struct Step {
    pub name: String,
    pub records: Vec<Record>,
}

pub struct Transcript {
    pub card: String,
    pub steps: Vec<Step>,
    /// Each QP transition that was sent, as `SERVICE COMMAND`.
    pub transitions: Vec<String>,
}

/// A line of the model's.
struct Line<'a> {
    class: &'a str,
    name: &'a str,
    bytes: Vec<u8>,
}

pub fn is_mlx5(card: &str) -> bool {
    card.starts_with("connectx4") || card.starts_with("connectx5")
}

/// Whether it is a ConnectX that starts with an Ethernet port.
pub fn has_ethernet(card: &str) -> bool {
    card.ends_with("-en") || card.ends_with("-vpi")
}

pub fn format(card: &str) -> Format {
    match card {
        "arbel" | "sinai" => Format::MemFree,
        _ if card.starts_with("connectx") => Format::ConnectX,
        _ => Format::Tavor,
    }
}

impl Transcript {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parts = text.split("step ");
        let card = parts
            .next()
            .and_then(|first| first.trim().strip_prefix("card "));
        let card = card.context("a transcript starts with its card")?;
        let mut reader = Reader {
            normaliser: Normaliser::new(format(card)),
            is_mlx5: is_mlx5(card),
            has_ethernet: has_ethernet(card),
            step: "",
            records: Vec::new(),
            transitions: Vec::new(),
        };
        let steps = parts.map(|part| reader.step(part)).collect::<Result<_>>()?;
        Ok(Self {
            card: card.into(),
            steps,
            transitions: reader.transitions,
        })
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.steps.iter().flat_map(|step| &step.records)
    }
}

struct Reader<'a> {
    normaliser: Normaliser,
    is_mlx5: bool,
    has_ethernet: bool,
    step: &'a str,
    records: Vec<Record>,
    transitions: Vec<String>,
}

impl<'a> Reader<'a> {
    fn step(&mut self, text: &'a str) -> Result<Step> {
        let mut lines = text.lines();
        self.step = lines.next().unwrap_or_default();
        self.normaliser
            .start_step(self.step.starts_with("requests"));
        let lines = lines.map(|line| match Vec::from_iter(line.split(' '))[..] {
            [class, name, bytes] => Ok(Line {
                class,
                name,
                bytes: hex::decode(bytes)?,
            }),
            _ => bail!("this is no record: {line}"),
        });
        let mut lines = lines.collect::<Result<Vec<_>>>()?.into_iter().peekable();
        let mut after_init_hca = false;
        while let Some(line) = lines.next() {
            if line.class != "icm" {
                after_init_hca = line.name == "INIT_HCA";
            }
            match line.class {
                "command" => {
                    let [mailbox, rest] = ["mailbox", "rest"].map(|class| {
                        lines
                            .next_if(|next| next.class == class)
                            .map(|next| next.bytes)
                    });
                    if mailbox.is_some() || line.name != "MAD_IFC" {
                        self.command(line, mailbox, rest.unwrap_or_default());
                    }
                }
                // A MAD can come at any time, so a step can end between its command and its mailbox.
                "mailbox" | "rest" if line.name == "MAD_IFC" => {}
                "entry" => {
                    let message = lines.next().context("an entry has its message")?;
                    self.message(line, message.bytes);
                }
                "config" => {
                    let kind = format!(
                        "write of {} bytes at {} in configuration space",
                        line.bytes.len(),
                        line.name
                    );
                    self.add(kind, line.bytes.into_iter().rev().collect(), false);
                }
                "mpt" => {
                    for bytes in self.normaliser.mailbox(Opcode::SW2HW_MPT, line.bytes) {
                        self.add("SW2HW_MPT's mailbox".into(), bytes, true);
                    }
                }
                "write" => self.write(line)?,
                "icm" => self.icm(line, after_init_hca),
                _ => self.queue_record(line)?,
            }
        }
        if self.has_ethernet {
            self.forget_repeats();
        }
        Ok(Step {
            name: self.step.into(),
            records: std::mem::take(&mut self.records),
        })
    }

    /// A work item writes the whole multicast filter, and may run once for several changes or once
    /// for each. So only a step's last list counts.
    fn forget_repeats(&mut self) {
        let starts_list = |record: &Record| ethernet::starts_multicast_list(&record.bytes);
        let is_filter = |record: &Record| record.kind == "SET_MCAST_FLTR";
        let lists = self
            .records
            .iter()
            .filter(|record| is_filter(record) && starts_list(record));
        let (last, mut list) = (lists.count(), 0);
        self.records.retain(|record| {
            list += usize::from(is_filter(record) && starts_list(record));
            !is_filter(record) || list == 0 || list == last
        });
    }

    fn is_quiet(&self) -> bool {
        QUIET_STEPS.iter().any(|quiet| self.step.starts_with(quiet))
    }

    fn add(&mut self, kind: String, bytes: Vec<u8>, pairs: bool) {
        self.records.push(Record {
            kind,
            bytes,
            pairs,
            is_command: false,
        });
    }

    fn add_command(&mut self, kind: &str, bytes: Vec<u8>) -> bool {
        let is_periodic = PERIODIC.contains(&kind);
        let pairs = !is_periodic && !UNPAIRED.iter().any(|start| kind.starts_with(start));
        let in_background =
            self.has_ethernet && !self.step.starts_with("probe") && BACKGROUND.contains(&kind);
        self.records.push(Record {
            kind: kind.into(),
            bytes,
            pairs,
            is_command: !is_periodic && !in_background,
        });
        pairs
    }

    fn command(&mut self, mut line: Line<'_>, mailbox: Option<Vec<u8>>, rest: Vec<u8>) {
        let connectx = self.normaliser.format == Format::ConnectX;
        let is_transition = line.name.ends_with("_QP");
        // A command that does several jobs on an Ethernet port is a kind for each.
        let setting = ethernet::port_setting(&line.bytes).filter(|_| connectx);
        let role = mailbox.as_deref().filter(|_| connectx && is_transition);
        let name = &match (setting, role.and_then(ethernet::ring_role)) {
            (Some(setting), _) => format!("{} {setting}", line.name),
            (_, Some(role)) => format!("{} of the {role}", line.name),
            _ if connectx && ethernet::is_config_query(&line.bytes) => "QUERY_CONFIG_DEV".into(),
            _ => line.name.into(),
        };
        let opcode = self.normaliser.command(&mut line.bytes, mailbox.is_some());
        let pairs = self.add_command(name, line.bytes);
        let Some(mut mailbox) = mailbox else {
            return;
        };
        if let Some(setting) = setting {
            ethernet::port_mailbox(setting, &mut mailbox);
        }
        if is_transition {
            let context = prm::qp::CommonContext::decode(&mailbox[prm::qp::QP_CONTEXT_OFFSET..]);
            self.transitions.push(format!("{} {name}", context.service));
        }
        // `mlx4_core` clears a whole mailbox. `ib_mthca` leaves old bytes after the structure.
        if connectx {
            mailbox.extend(rest);
        }
        let kind = match MadHeader::decode(&mailbox) {
            mad if name == "MAD_IFC" && mad.transaction != 0 => "MAD_IFC's source".into(),
            mad if name == "MAD_IFC" => format!(
                "MAD_IFC's {} {} of {:#06x}",
                mad.class, mad.method, mad.attribute
            ),
            _ => format!("{name}'s mailbox"),
        };
        for bytes in self.normaliser.mailbox(opcode, mailbox) {
            self.add(kind.clone(), bytes, pairs);
        }
    }

    /// An mlx5 command. Those that do several jobs are a kind for each.
    fn message(&mut self, mut entry: Line<'_>, mut message: Vec<u8>) {
        let name = entry.name;
        let kind =
            normalise::mlx5::job(&message).map_or(name.into(), |job| format!("{name} {job}"));
        let transition =
            normalise::mlx5::service(&message).map(|service| format!("{service} {name}"));
        self.transitions.extend(transition);
        normalise::mlx5::entry(
            mlx5::CommandHeader::decode(&message).opcode,
            &mut entry.bytes,
        );
        let pairs = self.add_command(&kind, entry.bytes);
        for page in normalise::mlx5::message(&mut message) {
            self.add(format!("{name}'s pages"), page, false);
        }
        self.add(format!("{kind}'s input"), message, pairs);
    }

    fn write(&mut self, mut line: Line<'_>) -> Result<()> {
        let (bar, offset) = line
            .name
            .split_once("/0x")
            .context("a write has a BAR and an offset")?;
        let (width, mut offset) = (line.bytes.len(), usize::from_str_radix(offset, 16)?);
        let place = match bar {
            "0" if self.is_mlx5 => {
                if normalise::mlx5::is_for_queue(offset) && !self.is_quiet() {
                    return Ok(());
                }
                normalise::mlx5::register(offset, &mut line.bytes, |count| {
                    self.normaliser.counter(count)
                })
            }
            "0" if offset == regs::RESET => {
                self.add_command("reset", line.bytes);
                return Ok(());
            }
            "0" => {
                self.normaliser.register(offset, &mut line.bytes);
                format!("at {offset:#x} in BAR 0")
            }
            "2" if !self.is_quiet() => return Ok(()),
            "2" => {
                self.normaliser.doorbell(&mut offset, &mut line.bytes);
                format!("at {offset:#x} in a UAR")
            }
            _ => {
                normalise::mtt_entry(&mut line.bytes);
                "to attached memory".into()
            }
        };
        self.add(format!("write of {width} bytes {place}"), line.bytes, false);
        Ok(())
    }

    /// At INIT_HCA the pages must be as many. Later, a table must stay whole if the C driver's does.
    fn icm(&mut self, line: Line<'_>, at_init_hca: bool) {
        let (mapped, all) = line.bytes.split_at(4);
        let whole = u32::from(mapped == all).to_be_bytes();
        self.add(
            format!("whether all ICM of {} is mapped", line.name),
            whole.into(),
            false,
        );
        if at_init_hca {
            self.add(
                format!("pages of ICM of {} at INIT_HCA", line.name),
                line.bytes,
                true,
            );
        }
    }

    fn queue_record(
        &mut self,
        Line {
            class,
            name,
            mut bytes,
        }: Line<'_>,
    ) -> Result<()> {
        // QP0 and QP1 have a step of their own, before there is a subnet manager.
        let is_special = class == "packet"
            || ["MLX/", "QP0/", "QP1/"]
                .iter()
                .any(|start| name.starts_with(start));
        // Only the driver posts on that QP, and as often as it likes.
        let is_umr_qp = name.starts_with("UMR/");
        if class != "mtt"
            && !is_umr_qp
            && (!self.is_quiet() || (is_special && !self.step.starts_with("special")))
        {
            return Ok(());
        }
        match class {
            "packet" if self.has_ethernet => ethernet::mad_packet(&mut bytes),
            "send" if self.has_ethernet && is_special => ethernet::mad_wqe(&mut bytes),
            _ => {}
        }
        match self.is_mlx5 {
            true => normalise::mlx5::queue_record(class, name, &mut bytes, |count| {
                self.normaliser.counter(count)
            }),
            false => self.normaliser.queue_record(class, name, &mut bytes),
        }
        let (kind, pairs) = match class {
            "send" => (format!("{name} WQE"), !is_umr_qp),
            "receive" => (format!("{name} WQE"), true),
            "link" => (format!("link to a {name} WQE"), true),
            "packet" => (format!("packet of an MLX/{name} WQE"), true),
            "av" => ("address vector".into(), true),
            "completion" => ("work completion".into(), true),
            "record" => (format!("{name} doorbell record"), false),
            "mtt" => (format!("MTT {name}"), false),
            _ => bail!("no record has the class {class}"),
        };
        self.add(kind, bytes, pairs);
        Ok(())
    }
}
