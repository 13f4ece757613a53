// SPDX-License-Identifier: GPL-2.0

//! Profiles, as shipped and as users write them.

use crate::profile::{Family, Profile, SHIPPED};
use prm::Layout;

fn error(text: &str) -> String {
    format!("{:#}", Profile::parse("test", text).unwrap_err())
}

#[test]
fn every_shipped_profile_loads() {
    for (name, _) in SHIPPED {
        let profile = Profile::load(name).unwrap();
        let cabled = profile.family != Family::Mlx5 || name.starts_with("connectx5-ib");
        assert_eq!(profile.ports() > 0, cabled, "{name}");
    }
}

#[test]
fn replies_have_their_bytes_where_the_c_drivers_read_them() {
    let sinai = Profile::load("sinai").unwrap();
    assert_eq!(
        sinai.infinihost_fw.encode()[..8],
        [0x05, 0x04, 0, 1, 0, 0, 0, 2]
    );
    assert_eq!(sinai.dev_lim.encode()[0x44..0x48], [0x00, 0x37, 0x03, 0x47]);
    assert_eq!(&sinai.adapter.encode()[0xf0..0xf8], b"0_TM10B3");

    let topspin = Profile::load("tavor-topspin").unwrap().adapter.encode();
    assert_eq!(
        (&topspin[0x20..0x22], &topspin[0xfe..], &topspin[0x40..0x43]),
        (&[5, 0xad][..], &[5, 0xad][..], &b"HCA"[..])
    );
    assert_eq!(
        Profile::load("connectx3").unwrap().dev_cap.encode()[0xc1],
        0x80
    );
    assert_eq!(
        Profile::load("connectx3-private-clock")
            .unwrap()
            .dev_cap
            .encode()[0xc1],
        0
    );
}

#[test]
fn a_profile_changes_only_what_it_names() {
    let clean = "base = \"connectx3\"\n[query_dev_cap]\nlog_max_qps = 18\n";
    for text in [
        clean.into(),
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
    ] {
        let caps = Profile::parse("test", &text).unwrap().dev_cap;
        assert_eq!(
            (caps.log_max_qps, caps.log_max_cqs, caps.flags >> 60),
            (18, 24, 0xe)
        );
    }
}

#[test]
fn a_mistake_gets_one_line_that_names_it() {
    for (text, part) in [
        (
            "base = 'sinia'",
            "unknown card `sinia`: the choices are tavor, ",
        ),
        (
            "base = 'sinai'\nbord_id = ''",
            "unknown field `bord_id`, expected one of `base`",
        ),
        ("base = 'sinai'\npci.devic = 1", "unknown field `devic`"),
        (
            "base = 'sinai'\nquery_dev_lim.max_qps = 1",
            "unknown key `query_dev_lim.max_qps`: the choices are ",
        ),
        (
            "base = 'sinai'\nquery_dev_lim.log_max_qps = 32",
            "`query_dev_lim.log_max_qps`: must be a number from 0 to 0x1f",
        ),
        (
            "base = 'sinai'\nquery_dev_cap.flags = 1",
            "`query_dev_cap` is for another chip family",
        ),
        (
            "base = 'connectx5'\nclock_mhz = 1",
            "with the clock in `hca_cap` on mlx5",
        ),
        (
            "base = 'connectx3'\nethernet_cap.swp = true",
            "`ethernet_cap` is for another",
        ),
        (
            "base = 'connectx5'\nethernet_cap.swp = 2",
            "must be true or false",
        ),
        (
            "base = 'sinai'\nquery_fw.doorbell_offsets = [1]",
            "an array of 16 bytes",
        ),
        (
            "base = 'sinai'\nfw_version = '1.2'",
            "`fw_version` must be three numbers",
        ),
        (
            "base = 'sinai'\nboard_id = '12345678901234567'",
            "room for 16 bytes",
        ),
        (
            "base = 'sinai'\npci.capabilities = [['pm', 0xfc]]",
            "from 0x40 to 0xf8",
        ),
        ("base = 'sinai'\n\nchip = ", "line 3 is not TOML"),
        ("base = 'sinai'\rtopspin = true", r"\rtopspin"),
        ("", "missing field `chip`"),
    ] {
        let error = error(text);
        assert!(error.contains(part) && !error.contains('\n'), "{error}");
    }
}

#[test]
fn a_mistake_is_given_its_line() {
    for wrong in [
        "bord_id = ''",
        "fw_version = '1.2'",
        "topspin = 'yes'",
        "pci.devic = 1",
        "pci = { device = 70000 }",
        "query_dev_lim.log_max_qps = 32",
    ] {
        let error = error(&format!("\u{feff}base = 'sinai'\r\n\r\n{wrong}\r\n"));
        assert!(error.starts_with("line 3: "), "{error}");
    }
    let error = error("base = 'sinai'\n[query_fw]\nlog_max_commands = 4\neq_arm = 1");
    assert!(error.starts_with("line 4: "), "{error}");
}

/// A dump of version 1, from the modelled `connectx3-dual`.
const DUMP: &str = include_str!("stored/0.1.0/connectx3.dump");

#[test]
fn a_dump_gives_the_card_without_its_guids() {
    let text = crate::import::profile(DUMP).unwrap();
    let (made, card) = (
        Profile::parse("test", &text).unwrap(),
        Profile::load("connectx3-dual").unwrap(),
    );
    assert_eq!(made.connectx_fw, card.connectx_fw);
    let reply = format!("QUERY_DEV_LIM 0 {}", hex::encode(made.dev_cap.encode()));
    assert!(DUMP.lines().any(|line| line == reply));
    assert!(
        text.contains("clock_mhz = 427") && !text.contains("guid"),
        "{text}"
    );
    let mailed = format!("\u{feff}\r\n{}", DUMP.replace('\n', " \r\n"));
    assert_eq!(crate::import::profile(&mailed).unwrap(), text);
}

#[test]
fn a_spoilt_dump_is_refused() {
    for (from, to, part) in [
        ("rhca-dump 1", "rhca-dump 2", "needs a later hcasim"),
        ("QUERY_FW 0", "QUERY_FX 0", "`QUERY_FW 0` is missing"),
        ("PCI_DEVICE 0 1003", "PCI_DEVICE 0 10", "has 1 bytes, not 2"),
        ("PCI_DEVICE 0 1003", "PCI_DEVICE 0 100g", "line 2"),
    ] {
        let error = crate::import::profile(&DUMP.replace(from, to)).unwrap_err();
        assert!(format!("{error:#}").contains(part), "{error:#}");
    }
}
