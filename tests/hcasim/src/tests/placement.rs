// SPDX-License-Identifier: GPL-2.0

//! Where INIT_HCA may put the context tables.

use super::host::{Host, ICM_SIZE, OUTBOX, PAGE, SLOT};
use crate::{fabric::Options, stats::Rule};
use prm::{
    cmd::{Opcode, Status},
    connectx::{InitHca, QueryFunc},
    Layout,
};

/// Starts a ConnectX, and gives the usual mailbox for INIT_HCA.
fn started(card: &str) -> (Host, InitHca) {
    let mut host = Host::new(&[card], &Options::default());
    host.start_firmware();
    let init = InitHca::decode(&host.init_hca());
    (host, init)
}

#[test]
fn only_the_table_of_system_eqs_may_pass_the_end() {
    for (card, log_eqs, num_system_eqs, status) in [
        ("connectx3", 7, 0, Status::OK),
        ("connectx3", 8, 0, Status::BAD_PARAM),
        ("connectx3", 0x1f, 1024, Status::OK),
        ("connectx3", 0x1f, 512, Status::BAD_PARAM),
        ("connectx2", 0x1f, 0, Status::BAD_PARAM),
    ] {
        let (mut host, init) = started(card);
        // There is room for 128 contexts.
        let base = ICM_SIZE - 4 * PAGE;
        host.map(Opcode::MAP_ICM, base, 0, 2 * SLOT);
        let init = InitHca {
            eqc_base: base >> 8,
            log_eqs,
            num_system_eqs,
            ..init
        };
        let ended = host.command(Opcode::INIT_HCA, 0, &init.encode());
        assert_eq!(ended, status, "{card}: {log_eqs:#x}, {num_system_eqs}");
    }
}

#[test]
fn a_function_has_its_share_of_the_system_eqs() {
    let mut host = Host::open("connectx3");
    host.must(Opcode::QUERY_FUNC, 0, &[]);
    let share: QueryFunc = host.get(OUTBOX);
    assert_eq!((share.reserved_eqs, share.max_eqs), (8, 512));
}

#[test]
fn the_whole_multicast_table_must_have_memory() {
    // The table is in slot 5, and has 16 pages.
    const LOG_ENTRIES: u8 = 8;
    for card in ["sinai", "connectx3"] {
        for missing in [None, Some(0), Some(8), Some(15)] {
            let mut host = Host::new(&[card], &Options::default());
            host.start_firmware();
            // The field lies alike in both families.
            let mut init = host.init_hca();
            let field = InitHca::FIELDS
                .iter()
                .find(|f| f.name == "log_mc_table_size");
            field.unwrap().place.set(&mut init, LOG_ENTRIES.into());
            if let Some(page) = missing {
                host.immediate(Opcode::UNMAP_ICM, 0, 1, 5 * SLOT + page * PAGE);
            }
            host.command(Opcode::INIT_HCA, 0, &init);
            let broken = Vec::from_iter(missing.map(|_| Rule::UnmappedIcm));
            assert_eq!(host.rules(), broken, "{card}: page {missing:?}");
        }
    }
}

#[test]
fn only_an_unused_rdmarc_table_may_be_left_at_0() {
    for (log_rdmarc_per_qp, status) in [(0, Status::OK), (1, Status::BAD_PARAM)] {
        let (mut host, init) = started("connectx2");
        let init = InitHca {
            rdmarc_base: 0,
            log_rdmarc_per_qp,
            ..init
        };
        assert_eq!(host.command(Opcode::INIT_HCA, 0, &init.encode()), status);
    }
}
