// SPDX-License-Identifier: GPL-2.0

//! The mlx5 layouts on bytes that owe nothing to them.

use crate::mailbox;
use prm::{mlx5::*, Layout};

/// Checks that `value` is exactly these bytes, in a structure of `size`.
#[track_caller]
fn is<L: Layout>(value: L, size: usize, runs: &[(usize, &[u8])]) {
    let bytes = mailbox(runs);
    assert_eq!(L::decode(&bytes), value);
    assert_eq!(value.encode().as_ref(), &bytes[..size]);
}

#[test]
fn initialisation_segment() {
    let revision = Revision {
        major: 16,
        minor: 35,
        subminor: 0xfbe,
        interface: 5,
    };
    is(revision, 8, &[(0, &[0, 35, 0, 16, 0, 5, 0x0f, 0xbe])]);
    let queue = QueueAddress {
        page: 0x12_3456,
        interface_mode: NicInterface::DISABLED,
        log_entries: 5,
        log_stride: 6,
    };
    is(queue, 8, &[(0, &[0, 0, 0, 1, 0x23, 0x45, 0x61, 0x56])]);
    is(Readiness { initializing: true }, 4, &[(0, &[0x80])]);
    let health = Health {
        rfr: true,
        syndrome: 8,
    };
    is(health, 64, &[(56, &[0x80]), (61, &[8])]);
    is(HealthCounter { count: 0x010203 }, 4, &[(1, &[1, 2, 3])]);
}

#[test]
fn a_signed_entry() {
    let entry = Entry {
        transport: TRANSPORT_PCI,
        input_length: 0x20,
        input_block: 0x1_0000_0400,
        input: [0xaa; 16],
        output: [0xbb; 16],
        output_block: 0x800,
        output_length: 0x110,
        control: EntryControl {
            token: 0x40,
            signature: 0x99,
            delivery: Delivery::BAD_TOKEN,
            card_owns: true,
        },
    };
    let signature = !(7 ^ 0x20 ^ 1 ^ 4 ^ 8 ^ 1 ^ 0x10 ^ 0x40 ^ 5);
    is(
        entry.signed(),
        64,
        &[
            (0, &[7, 0, 0, 0, 0, 0, 0, 0x20, 0, 0, 0, 1, 0, 0, 4, 0]),
            (16, &[0xaa; 16]),
            (32, &[0xbb; 16]),
            (54, &[8, 0, 0, 0, 1, 0x10, 0x40, signature, 0, 5]),
        ],
    );
}

#[test]
fn a_signed_block() {
    let control = BlockControl {
        next: 0xc00,
        number: 2,
        token: 0x40,
        control_signature: 0x12,
        signature: 0x34,
    };
    let end = [
        0x0c,
        0,
        0,
        0,
        0,
        2,
        0,
        0x40,
        !(0x0c ^ 2 ^ 0x40),
        0x81 ^ 0x03,
    ];
    is(control.signed(&[0x81, 0x03]), 64, &[(54, &end)]);
    assert_eq!((BLOCK_SIZE, BLOCK_ALIGN), (576, 1024));
    assert_eq!([0, 16, 17, 528, 529].map(blocks), [0, 0, 1, 1, 2]);
}

#[test]
fn inline_parts() {
    let header = CommandHeader {
        opcode: Opcode::QUERY_HCA_CAP,
        modifier: CapabilityPage::ETHERNET.current(),
    };
    is(header, 8, &[(0, &[1, 0, 0, 0, 0, 0, 0, 3])]);
    let header = ReplyHeader {
        status: Status::BAD_OUTPUT_LEN,
        syndrome: 0x0102_0304,
    };
    is(header, 8, &[(0, &[0x51, 0, 0, 0, 1, 2, 3, 4])]);
    is(Issi { current: 1 }, 8, &[(3, &[1])]);
    is(
        Pages {
            function: 2,
            count: 0x1234,
        },
        8,
        &[(3, &[2, 0, 0, 0x12, 0x34])],
    );
    is(PagesReturned { count: 0x300 }, 8, &[(2, &[3])]);
    is(
        VportState {
            admin_state: 2,
            state: 1,
        },
        8,
        &[(7, &[0x21])],
    );
    let access = AccessRegister {
        register: Register::PTYS,
        argument: 9,
    };
    is(access, 8, &[(2, &[0x50, 0x04, 0, 0, 0, 9])]);
}

#[test]
fn payloads() {
    is(SupportedIssi { steps: 2 }, 96, &[(95, &[2])]);
    is(PageAddress { page: 0x10_0002 }, 8, &[(3, &[1, 0, 0, 0x20])]);
    let board_id = *b"MT_0000000011\0\0\0";
    is(
        Adapter {
            vendor_id: 0x2c9,
            board_id,
        },
        256,
        &[(26, &[2, 0xc9]), (240, &board_id)],
    );
    let context = NicVportContext {
        min_inline_mode: 1,
        mtu: 0x5f2,
        system_image_guid: 3,
        port_guid: 4,
        node_guid: 5,
        mac: 0x0102_0304_0506,
    };
    is(
        context,
        256,
        &[
            (0, &[1]),
            (38, &[5, 0xf2]),
            (47, &[3]),
            (55, &[4]),
            (63, &[5]),
            (246, &[1, 2, 3, 4, 5, 6]),
        ],
    );
    let speed = PortSpeed {
        port: 1,
        protocols: PROTOCOL_ETHERNET,
        supported: 7,
        enabled: 3,
        active: 2,
        ..Default::default()
    };
    is(
        speed,
        64,
        &[(1, &[1, 0, 4]), (15, &[7]), (27, &[3]), (39, &[2])],
    );
    is(HostEndianness { big: true }, 16, &[(0, &[0x80])]);
}

#[test]
fn general_page() {
    let caps = GeneralCaps {
        log_max_srq_size: 14,
        log_max_qp_size: 15,
        log_max_qps: 17,
        log_max_srqs: 23,
        log_max_cq_size: 22,
        log_max_cqs: 24,
        log_max_eq_size: 21,
        log_max_mkeys: 25,
        log_max_eqs: 6,
        log_max_klm_list_size: 16,
        log_max_requester_per_qp: 4,
        log_max_responder_per_qp: 5,
        end_padding: true,
        vport_counters: true,
        max_counter_sets: 0x103,
        pkey_table_size: 1,
        nic_flow_table: true,
        local_ca_ack_delay: 16,
        port_type: PORT_TYPE_ETHERNET,
        num_ports: 2,
        log_max_message: 30,
        cqe_version: 1,
        fixed_entity_size: true,
        command_checksum: CHECKSUM_ENABLED,
        ethernet_offloads: true,
        apm: true,
        memory_windows: true,
        bad_qkey_counter: true,
        bad_pkey_counter: false,
        log_uar_area_mib: 5,
        log_min_page_size: 12,
        log_blueflame_size: 9,
        max_send_wqe_size: 0x400,
        max_receive_wqe_size: 0x200,
        max_qps_per_group: 240,
        log_max_groups: 21,
        log_max_pds: 23,
        log_max_rqs: 20,
        log_max_rq_tables: 16,
        log_max_rq_table_size: 11,
        log_uar_page_size: 4,
        clock_mhz: 156,
        clock_khz: 156_250,
        ..Default::default()
    };
    is(
        caps,
        256,
        &[
            (
                16,
                &[14, 15, 0, 17, 0, 23, 0, 0, 0, 22, 0, 24, 21, 25, 0, 6],
            ),
            (35, &[16]),
            (41, &[4, 0, 5, 0x80]),
            (48, &[0x41, 3, 0, 1, 2, 16, 1, 2, 30]),
            (63, &[1, 1, 0, 0xc0, 8, 0, 2, 0x42, 0, 0, 5, 0, 12, 0, 9]),
            (82, &[4, 0, 0, 0, 2]),
            (95, &[240, 0, 0, 0, 21, 0, 23]),
            (108, &[20, 0, 0, 0, 0, 16, 11]),
            (147, &[4]),
            (155, &[156, 0, 0x02, 0x62, 0x5a]),
        ],
    );
}

#[test]
fn ethernet_page() {
    let none = EthernetCaps::default();
    let caps = EthernetCaps {
        csum_cap: true,
        max_lso_cap: 18,
        inline_mode: InlineMode::NOT_REQUIRED,
        swp: true,
        ..none
    };
    is(caps, 256, &[(0, &[0x80, 18, 0x20, 0, 0x80])]);
    is(
        EthernetCaps {
            vlan_cap: true,
            swp_csum: true,
            ..none
        },
        256,
        &[(0, &[0x40, 0, 0, 0, 0x40])],
    );
    is(
        EthernetCaps {
            swp_lso: true,
            ..none
        },
        256,
        &[(4, &[0x20])],
    );
}
