// SPDX-License-Identifier: GPL-2.0

//! Profiles and dumps as release 0.1.0 saved them. The files in `stored/0.1.0` never change.
//!
//! `meanings` there is what [`meanings`] gave when it was run on that release's code.

use crate::profile::{shipped_text, Profile};
use prm::Layout;
use std::{collections::BTreeMap, fs, path::PathBuf};
use toml::{Table, Value};

fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("src/tests/stored/0.1.0")
}

/// The texts of the files of one kind, by their names.
fn files(extension: &str) -> BTreeMap<String, String> {
    let paths = fs::read_dir(folder()).unwrap().map(|e| e.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|e| e == extension));
    let read = |path: PathBuf| {
        let name = path.file_stem().unwrap().to_string_lossy().into();
        (name, fs::read_to_string(path).unwrap())
    };
    paths.map(read).collect()
}

/// The bytes that a card reports.
fn replies(card: &Profile) -> Vec<(&'static str, Vec<u8>)> {
    macro_rules! encoded {
        ($($name:literal: $reply:expr),*) => { vec![$(($name, $reply.encode().to_vec())),*] };
    }
    let mlx5 = &card.mlx5;
    encoded!(
        "SYS_EN": card.ddr_error.unwrap_or_default(), "QUERY_ADAPTER": card.adapter,
        "QUERY_DDR": card.ddr, "QUERY_FW": card.infinihost_fw, "QUERY_DEV_LIM": card.dev_lim,
        "ConnectX QUERY_FW": card.connectx_fw, "QUERY_DEV_CAP": card.dev_cap,
        "QUERY_PORT 1": card.query_port[0], "QUERY_PORT 2": card.query_port[1],
        "NodeInfo": card.node_info, "PortInfo": card.port_info, "MlnxPortInfo": card.mlnx_port_info,
        "revision": mlx5.revision, "command queue": mlx5.command_queue, "QUERY_ISSI": mlx5.issi,
        "mlx5 QUERY_ADAPTER": mlx5.adapter, "general caps": mlx5.hca_cap,
        "Ethernet caps": mlx5.ethernet_cap, "vport": mlx5.nic_vport, "PTYS": mlx5.port_speed
    )
}

/// What the card has made of a key that is in no reply.
fn setting(card: &Profile, key: &str) -> Option<String> {
    macro_rules! members {
        ($($($member:ident).+),*) => {$(
            if key == [$(stringify!($member)),+].join(".") {
                return Some(format!("{:?}", card.$($member).+));
            }
        )*};
    }
    members! {
        description, clock_mhz, clock_mhz_after_init_port, command_delay_us, mad_delay_us,
        pma_capability_mask, pma_capability_mask2, memory.size_mib, memory.firmware_kib,
        pci.device, pci.revision, pci.class, pci.link_generation, pci.function_reset,
        pci.register_bar_mib, pci.uar_bar_mib, pci.memory_bar, pci.msix_vectors, pci.msix_table,
        pci.msix_pba, pci.capabilities
    }
    match key {
        "base" => Some("opens".into()),
        "chip" => Some(format!("{:?} {:?}", card.family, card.chip)),
        "firmware_pages.boot" => Some(card.mlx5.pages.boot.to_string()),
        "firmware_pages.init" => Some(card.mlx5.pages.init.to_string()),
        _ => None,
    }
}

/// A profile's values, by keys such as `pci.device`.
fn flatten(text: &str) -> BTreeMap<String, Value> {
    let mut keys = BTreeMap::new();
    for (name, value) in text.parse::<Table>().unwrap() {
        match value {
            Value::Table(section) => {
                keys.extend(section.into_iter().map(|(k, v)| (format!("{name}.{k}"), v)))
            }
            value => drop(keys.insert(name, value)),
        }
    }
    keys
}

fn spell(value: &Value) -> String {
    match value {
        Value::Array(all) => format!("[{}]", Vec::from_iter(all.iter().map(spell)).join(",")),
        Value::String(text) => format!("{text:?}"),
        Value::Integer(number) => number.to_string(),
        flag => flag.as_bool().unwrap().to_string(),
    }
}

/// The bits of the replies that change when `key` is set to nothing.
fn effect(card: &Profile, keys: &BTreeMap<String, Value>, key: &str) -> String {
    let blank = match (key, &keys[key]) {
        ("fw_version", _) => "'0.0.0'".into(),
        ("board_id", _) => "''".into(),
        ("topspin", _) => "false".into(),
        (_, Value::Array(bytes)) => format!("{:?}", vec![0; bytes.len()]),
        _ => "0".to_owned(),
    };
    let line = |(other, value): (&String, _)| match other == key {
        true => format!("{other} = {blank}\n"),
        false => format!("{other} = {}\n", spell(value)),
    };
    let without = Profile::parse(key, &String::from_iter(keys.iter().map(line))).unwrap();
    let pairs = replies(card).into_iter().zip(replies(&without));
    let changes = pairs.filter_map(|((name, new), (_, old))| {
        let bits = Vec::from_iter(new.iter().zip(old).map(|(new, old)| new ^ old));
        let first = bits.iter().position(|&byte| byte != 0)?;
        let last = bits.iter().rposition(|&byte| byte != 0)?;
        let bits = hex::encode(&bits[first..=last]);
        Some(format!("{name} at {first:#x}: {bits}"))
    });
    let changes = Vec::from_iter(changes);
    match changes.is_empty() {
        true => "nothing".into(),
        false => changes.join("; "),
    }
}

/// A line for each key of each profile, with what it does. What a profile inherits is left out,
/// and so is a field of a reply unless the profile is one of those that set them all.
fn meanings() -> Vec<String> {
    let mut lines = Vec::new();
    for (name, text) in files("toml") {
        let card = Profile::parse(&name, &text).unwrap_or_else(|e| panic!("{name}: {e:#}"));
        let keys = flatten(&text);
        for key in keys.keys() {
            let meaning = match setting(&card, key) {
                Some(value) => value,
                None if key.contains('.') && !name.starts_with("every-key") => continue,
                None => effect(&card, &keys, key),
            };
            lines.push(format!("{name} {key}: {meaning}"));
        }
    }
    lines
}

#[test]
fn every_key_of_a_stored_profile_keeps_its_name_and_meaning() {
    let released = fs::read_to_string(folder().join("meanings")).unwrap();
    let now = meanings();
    for (now, released) in now.iter().zip(released.lines()) {
        assert_eq!(now, released);
    }
    assert_eq!(now.len(), released.lines().count());
}

#[test]
fn the_changelog_names_each_key_that_a_shipped_profile_has_changed() {
    let changelog =
        fs::read_to_string(folder().join("../../../../../../Documentation/changelog.rst"));
    let changelog = changelog.unwrap();
    let mut stored = files("toml");
    stored.retain(|name, _| !name.starts_with("every-key") && name != "unusual");
    for (name, text) in stored {
        let (old, new) = (flatten(&text), flatten(shipped_text(&name).unwrap()));
        let keys = old.keys().chain(new.keys());
        for key in keys.filter(|&key| old.get(key) != new.get(key)) {
            let field = key.rsplit('.').next().unwrap();
            assert!(changelog.contains(field), "{name} has changed {key}");
        }
    }
}

#[test]
fn a_stored_dump_gives_a_card_with_the_same_replies() {
    let dumps = files("dump");
    assert_eq!(dumps.len(), 4);
    for (name, dump) in dumps {
        let line = |start: &str| {
            let digits = dump.lines().find_map(|line| line.strip_prefix(start));
            digits.map(|digits| hex::decode(digits.trim()).unwrap())
        };
        let card = Profile::parse(&name, &crate::import::profile(&dump).unwrap()).unwrap();
        let same = |start: &str, bytes: &[u8], part: std::ops::Range<usize>| {
            let saved = line(start).unwrap();
            assert_eq!(bytes[part.clone()], saved[part], "{name}: {start}");
        };
        same("PCI_DEVICE 0", &card.pci.device.to_be_bytes(), 0..2);
        same("PCI_REVISION 0", &[card.pci.revision], 0..1);
        same("QUERY_ADAPTER 0", &card.adapter.encode(), 0..0x100);
        // The device id and the revision.
        same("NODE_INFO 0", &card.node_info.encode(), 0x1e..0x24);
        // The capability mask.
        same("PORT_INFO 1", &card.port_info.encode(), 0x14..0x18);
        if line("QUERY_PORT 1").is_some() {
            same("QUERY_FW 0", &card.connectx_fw.encode(), 0..0x100);
            same("QUERY_DEV_LIM 0", &card.dev_cap.encode(), 0..0x100);
            same("QUERY_PORT 1", &card.query_port[0].encode(), 0..0x10);
        } else {
            // The rest has bus addresses.
            same("QUERY_FW 0", &card.infinihost_fw.encode(), 0..0x20);
            same("QUERY_DEV_LIM 0", &card.dev_lim.encode(), 0..0x100);
            assert_eq!(card.memory.size_mib, 128, "{name}");
        }
    }
}
