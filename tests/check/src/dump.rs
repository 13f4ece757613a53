// SPDX-License-Identifier: GPL-2.0

//! The driver's dump of a card, without what identifies that card.

use crate::card::Card;
use crate::child;
use crate::privacy::Privacy;
use anyhow::{ensure, Context, Result};
use prm::cmd::{QueryAdapter, TOPSPIN_SIGNATURE};
use prm::connectx::QueryPort;
use prm::mad::{NodeInfo, PortInfo};
use prm::Layout;
use std::fmt::Write;

const HEADER: &str = "rhca-dump 1";
/// The lines that are the same on every card of a model. Their reserved bits are kept too.
const ANONYMOUS: [&str; 9] = [
    "PCI_DEVICE",
    "PCI_REVISION",
    "BAR_SIZE",
    "QUERY_FW",
    "QUERY_DDR",
    "ENABLE_LAM",
    "QUERY_DEV_LIM",
    "QUERY_HCA",
    "MLNX_PORT_INFO",
];

/// Zeroes the fields of `L` with these `names`, and has `privacy` remember what they held.
fn blank<L: Layout>(bytes: &mut [u8], names: &[&str], privacy: &mut Privacy) -> Option<()> {
    (bytes.len() == L::SIZE).then_some(())?;
    for name in names {
        let field = L::FIELDS.iter().find(|field| field.name == *name)?;
        privacy.learn_number(field.place.get(bytes));
        field.place.set(bytes, 0);
    }
    Some(())
}

/// Most of this reply is free for the board's vendor, so only its known fields are kept.
fn known_fields(bytes: &mut Vec<u8>) -> Option<()> {
    let mut adapter = (bytes.len() == QueryAdapter::SIZE).then(|| QueryAdapter::decode(bytes))?;
    let id = &mut adapter.topspin_board_id;
    let length = match adapter.signature1 {
        TOPSPIN_SIGNATURE => id.iter().take_while(|&&byte| byte != 0).count(),
        _ => 0,
    };
    id[length..].fill(0);
    *bytes = adapter.encode().into();
    Some(())
}

/// What may be shown of one line. A line that this program does not know gives nothing.
fn scrub_line(line: &str, privacy: &mut Privacy) -> Option<String> {
    let [name, modifier, digits] = Vec::from_iter(line.split_whitespace())[..] else {
        return None;
    };
    let mut bytes = hex::decode(digits).ok()?;
    let guids = ["system_image_guid", "node_guid", "port_guid"];
    match name {
        "NODE_INFO" => blank::<NodeInfo>(&mut bytes, &guids, privacy),
        "PORT_INFO" => blank::<PortInfo>(&mut bytes, &["mkey", "gid_prefix"], privacy),
        "QUERY_PORT" => blank::<QueryPort>(&mut bytes, &["mac"], privacy),
        "QUERY_ADAPTER" => known_fields(&mut bytes),
        _ => ANONYMOUS.contains(&name).then_some(()),
    }?;
    Some(format!("{name} {modifier} {}", hex::encode(bytes)))
}

/// A dump that may be sent.
pub struct Dump(pub String);

impl Dump {
    fn scrub(raw: &str, privacy: &mut Privacy) -> Result<Self> {
        ensure!(
            raw.lines().next() == Some(HEADER),
            "the dump needs a later rhca-check"
        );
        let mut text = format!("{HEADER}\n");
        for line in raw.lines().filter_map(|line| scrub_line(line, privacy)) {
            writeln!(text, "{line}")?;
        }
        Ok(Self(text))
    }

    /// The dump of a card that our driver has, or has just refused.
    pub fn read(card: &Card, privacy: &mut Privacy) -> Result<Self> {
        let read = |kind: &str| {
            let file = format!("/sys/kernel/debug/{kind}-{}/dump", card.address);
            child::run(&["cat", &file])
        };
        // A card whose restart has failed keeps its driver, but has only the second folder.
        let raw = read("rhca")
            .or_else(|error| read("rhca-refused").map_err(|_| error))
            .context("it takes debugfs, and a card that came back from its reset")?;
        Self::scrub(&raw, privacy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUMP: &str = include_str!("../../hcasim/src/tests/stored/0.1.0/connectx3.dump");

    #[test]
    fn the_guids_go_and_the_profile_stays() {
        let Dump(text) = Dump::scrub(DUMP, &mut Privacy::default()).unwrap();
        assert!(DUMP.contains("c9030000105") && !text.contains("c9030000105"));
        let profile = |dump| hcasim::import::profile(dump).unwrap();
        assert_eq!(profile(&text), profile(DUMP));
    }

    #[test]
    fn a_vendors_text_and_unknown_lines_go() {
        let mut adapter = [0; QueryAdapter::SIZE];
        adapter[0x22..0xf0].fill(b'7');
        let raw = format!(
            "{HEADER}\nQUERY_ADAPTER 0 {}\nVPD 0 3737\nNODE_INFO 0 3737\n",
            hex::encode(adapter)
        );
        let Dump(text) = Dump::scrub(&raw, &mut Privacy::default()).unwrap();
        assert!(
            text.contains("QUERY_ADAPTER") && !text.contains("37"),
            "{text}"
        );
    }
}
