// SPDX-License-Identifier: GPL-2.0

//! Each parser on bytes that owe nothing to the layouts.

use crate::{dev_cap, dev_lim, mailbox, BARS};
use prm::{checked::*, connectx, infinihost, Layout};

fn supply(reserved: u32, max: u32) -> Supply {
    Supply { reserved, max }
}

fn sinai_query_fw(doorbell_base: u64) -> infinihost::QueryFw {
    let bytes = mailbox(&[
        (0x00, &[0x05, 0x04, 0, 1, 0, 9, 0, 2]),
        (0x0f, &[4, 0, 0, 0, 1]),
        (0x20, &0xd80f_00d8u64.to_be_bytes()),
        (0x40, &0xd806_1748u64.to_be_bytes()),
        (0x48, &0xd807_2000u64.to_be_bytes()),
        (0x50, &[0, 0, 0, 4, 0, 8, 0, 12, 0, 16, 0, 20, 0, 24, 0, 28]),
        (0x60, &doorbell_base.to_be_bytes()),
    ]);
    Layout::decode(&bytes)
}

#[test]
fn memfree_query_fw() {
    let expected = Firmware {
        version: Version(1, 2, 9),
        commands: 16,
        pages: 1284,
        clear_interrupt: Location {
            bar: 0,
            offset: 0xf00d8,
        },
        ..Default::default()
    };
    let raw = sinai_query_fw(0xd000_1020);
    assert_eq!(
        Firmware::infinihost(&raw, Format::MemFree, BARS),
        Ok(expected)
    );
    assert_eq!(
        MemfreeEqRegisters::new(&raw, BARS[0]),
        Ok(MemfreeEqRegisters {
            arm: 0x61748,
            consumer: 0x72000
        })
    );
    assert_eq!(
        CommandDoorbells::new(&raw, BARS[1], 4096),
        CommandDoorbells::Present {
            page: 0x1000,
            words: [0x20, 0x24, 0x28, 0x2c, 0x30, 0x34, 0x38, 0x3c]
        }
    );
    assert_eq!(u64::from(expected.version), 0x1_0002_0009);
}

#[test]
fn doorbells_cross_a_page_by_the_hosts_page_size() {
    let crosses = |base, page_size| {
        matches!(
            CommandDoorbells::new(&sinai_query_fw(base), BARS[1], page_size),
            CommandDoorbells::CrossPage(_)
        )
    };
    assert!(!crosses(0xfe0, 4096) && crosses(0xfe4, 4096));
    assert!(!crosses(0xfe4, 16384) && crosses(0x3fe4, 16384));
    assert!(!crosses(0x3fe4, 65536) && crosses(0xffe4, 65536));
}

#[test]
fn tavor_query_fw_and_query_ddr() {
    let bytes = mailbox(&[(0x0f, &[6]), (0x20, &0xe7a0_0000u64.to_be_bytes())]);
    let raw = Layout::decode(&bytes);
    let firmware = Firmware::infinihost(&raw, Format::Tavor, BARS).unwrap();
    assert_eq!(
        (
            firmware.commands,
            firmware.pages,
            CommandDoorbells::new(&raw, BARS[1], 4096)
        ),
        (64, 0, CommandDoorbells::Absent)
    );

    let bytes = mailbox(&[
        (0, &0xe000_0000u64.to_be_bytes()),
        (8, &0xe7ff_ffffu64.to_be_bytes()),
        (0x13, &[0x10]),
    ]);
    let ddr = infinihost::QueryDdr::decode(&bytes);
    assert!(ddr.hidden);
    assert_eq!(
        Memory::attached(&ddr, &raw),
        Ok(Memory {
            start: 0xe000_0000,
            size: 0x7a0_0000
        })
    );
}

#[test]
fn connectx_query_fw_and_query_hca() {
    let bytes = mailbox(&[
        (
            0x00,
            &[0x06, 0x06, 0, 2, 0x13, 0x88, 0, 42, 0, 0, 0, 3, 0, 0, 0, 4],
        ),
        (0x20, &0xf0058u64.to_be_bytes()),
        (0x50, &0x78f50u64.to_be_bytes()),
        (0x58, &[0x40]),
    ]);
    let expected = Firmware {
        version: Version(2, 42, 5000),
        commands: 16,
        pages: 1542,
        clear_interrupt: Location {
            bar: 0,
            offset: 0xf0058,
        },
        ..Default::default()
    };
    assert_eq!(
        Firmware::clock(&Layout::decode(&bytes), BARS),
        Some(Location {
            bar: 2,
            offset: 0x78f50
        })
    );
    assert_eq!(
        Firmware::connectx(&Layout::decode(&bytes), BARS),
        Ok(expected)
    );
    assert_eq!(
        Firmware::clock_khz(&Layout::decode(&mailbox(&[(0x0c, &[0x01, 0xab])]))),
        427_000
    );
}

#[test]
fn query_dev_lim() {
    let raw = infinihost::QueryDevLim::decode(&dev_lim());
    let limits = Limits::infinihost(&raw, Format::MemFree, BARS[1], 4096).unwrap();
    assert_eq!(
        (
            limits.flags,
            limits.ports,
            limits.ack_delay,
            limits.static_rates
        ),
        (0x370347, 1, 15, 0xf)
    );
    assert_eq!(
        [limits.qps, limits.srqs, limits.cqs],
        [
            supply(1024, 1 << 23),
            supply(64, 1024),
            supply(128, 1 << 24)
        ]
    );
    assert_eq!(
        [limits.eqs, limits.mpts],
        [supply(1, 32), supply(16, 1 << 23)]
    );
    assert_eq!(
        [limits.pds, limits.uars],
        [supply(4, 32768), supply(2, 2048)]
    );
    assert_eq!(
        (limits.max_qp_wr, limits.max_srq_wr, limits.max_cqes),
        (16384, 16384, 131071)
    );
    assert_eq!(
        (limits.max_sge, limits.max_srq_sge, limits.max_wqe_size),
        (27, 27, 496)
    );
    assert_eq!(
        (limits.reserved_mtts, limits.max_requester, limits.max_icm),
        (2, 128, 1 << 32)
    );
    let entry = limits.entry;
    assert_eq!(
        [
            entry.qp,
            entry.qp_extension,
            entry.eq,
            entry.cq,
            entry.srq,
            entry.mpt
        ],
        [256, 32, 64, 64, 32, 64]
    );
    assert_eq!(
        PortLimits::infinihost(&raw),
        Ok(PortLimits {
            gids: 32,
            pkeys: 64,
            mtu: 4,
            width: 3,
            vls: 3
        })
    );

    let tavor = Limits::infinihost(&raw, Format::Tavor, BARS[1], 4096).unwrap();
    assert_eq!(
        (tavor.max_qp_wr, tavor.max_srq_wr, tavor.max_srq_sge),
        (16383, 16383, 15)
    );
}

#[test]
fn query_dev_cap() {
    let raw = Layout::decode(&dev_cap());
    let limits = Limits::connectx(&raw, BARS[1], 4096).unwrap();
    let features = Features::new(&raw, &limits, BARS[1], 4096).unwrap();
    assert_eq!(
        (limits.flags, features.memory_flags, features.reserved_lkey),
        (0x6000_0000_0007_80cf, 0xcc0, 0x8000)
    );
    assert_eq!(
        [limits.qps, limits.mpts, limits.eqs],
        [supply(64, 1 << 23), supply(256, 1 << 23), supply(8, 128)]
    );
    assert_eq!(
        [limits.uars, features.xrcds],
        [supply(128, 1024), supply(2, 65536)]
    );
    assert_eq!(
        (limits.max_qp_wr, limits.max_srq_wr, limits.max_cqes),
        (16351, 16383, 4194303)
    );
    assert_eq!(
        (limits.max_sge, limits.max_srq_sge, limits.max_wqe_size),
        (32, 31, 1008)
    );
    assert_eq!(
        (
            limits.ports,
            limits.log_max_message,
            features.log_max_lso,
            limits.min_page_size
        ),
        (2, 30, 17, 512)
    );
    assert_eq!(
        features.blueflame,
        BlueFlame {
            size: 512,
            per_page: 8
        }
    );
    assert!(features.has_clock && features.may_map_clock);
    let entry = limits.entry;
    assert_eq!(
        [
            entry.responder,
            entry.qp,
            entry.qp_extension,
            entry.qp_alternate,
            entry.cmpt
        ],
        [32, 256, 1, 64, 64]
    );
}

#[test]
fn connectx_asks_for_a_completion_with_both_bits() {
    let signaled = connectx::Signaled(true);
    let send = connectx::SendFlags {
        signaled,
        ..Default::default()
    };
    let mlx = connectx::MlxFlags {
        signaled,
        ..Default::default()
    };
    assert_eq!(send.encode(), [0, 0, 0, 0x0c]);
    assert_eq!(mlx.encode(), [0, 0, 0, 0x0c, 0, 0, 0, 0]);
    let read = |byte| connectx::SendFlags::decode(&[0, 0, 0, byte]).signaled.0;
    assert_eq!([0, 4, 8, 0x0c].map(read), [false, false, false, true]);
}

#[test]
fn secure_host_mode_restricts_all_four_methods() {
    let masks = [0x10, 0x20, 0x40, 0x70].map(|offset| (offset, &[0u8, 0, 0, 1][..]));
    let is_secure = |masks: &[_]| connectx::MadDemux::decode(&mailbox(masks)).is_secure_host();
    assert!(is_secure(&masks) && !is_secure(&masks[1..]) && !is_secure(&masks[..3]));
}

#[test]
fn query_port() {
    let port = |types| {
        connectx::QueryPort::decode(&mailbox(&[(
            0,
            &[types, 5, 0, 0, 0, 0, 3, 0x77, 0, 0, 0, 4],
        )]))
    };
    assert_eq!(
        PortOffer::new(&port(3)).map(|offer| offer.limits),
        Ok(PortLimits {
            gids: 128,
            pkeys: 128,
            mtu: 5,
            width: 3,
            vls: 4
        })
    );
    let types = |bits| PortOffer::new(&port(bits)).map(|offer| (offer.infiniband, offer.ethernet));
    assert_eq!([1, 2].map(types), [Ok((true, false)), Ok((false, true))]);
}

#[test]
fn query_adapter_in_both_forms() {
    let board = |runs: &[(usize, &[u8])]| Adapter::new(&Layout::decode(&mailbox(runs)));
    let mellanox = board(&[
        (0x08, &[0, 0, 0, 0xa1]),
        (0x10, &[63]),
        (0xf0, b"0_TM10B30002\0\0\n1"),
    ]);
    assert_eq!((mellanox.inta_pin, mellanox.revision), (Ok(63), 0xa1));
    assert!(board(&[(0x10, &[255])]).inta_pin.is_err());
    assert_eq!(String::from_iter(mellanox.board_id()), "MT_03B0120001?");

    let topspin = board(&[
        (0x20, &[0x05, 0xad]),
        (0x40, b"HCA.Cougar\0junk"),
        (0xfe, &[0x05, 0xad]),
    ]);
    assert_eq!(String::from_iter(topspin.board_id()), "HCA.Cougar");
    let endless = board(&[
        (0x20, &[0x05, 0xad]),
        (0x40, &[b'x'; 80]),
        (0xfe, &[0x05, 0xad]),
    ]);
    assert_eq!(endless.board_id().count(), 63);
}

#[test]
fn an_unusable_value_names_its_field() {
    let cases = [
        (0x19, 255, "log_max_cq_size"),
        (0x29, 32, "log_max_requester_per_qp"),
        (0x37, 0x33, "num_ports"),
        (0x49, 63, "log_uar_area_mib"),
        (0x49, 4, "log_uar_area_mib"),
        (0x4b, 13, "log_min_page_size"),
        (0x83, 3, "qpc_entry_size"),
    ];
    for (offset, byte, field) in cases {
        let mut bytes = dev_lim();
        bytes[offset] = byte;
        let error = Limits::infinihost(&Layout::decode(&bytes), Format::MemFree, BARS[1], 4096)
            .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with(&format!("unusable {field} 0x")),
            "{error}"
        );
    }
}
