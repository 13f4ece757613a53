// SPDX-License-Identifier: GPL-2.0

//! The pages of QUERY_HCA_CAP and SET_HCA_CAP.

use crate::{codes::codes, layout};

/// The size of a page, which is the payload of either command. A layout here is its start.
///
/// The layouts leave out most of what a card reports. To change a page, write back the bytes that
/// were read, with [`Layout::encode_into`](crate::Layout::encode_into) over them.
pub const CAPABILITY_PAGE_SIZE: usize = 0x1000;
/// [`GeneralCaps::port_type`] for InfiniBand.
pub const PORT_TYPE_INFINIBAND: u8 = 0;
/// [`GeneralCaps::port_type`] for Ethernet.
pub const PORT_TYPE_ETHERNET: u8 = 1;
/// [`GeneralCaps::command_checksum`]: the card neither checks nor writes signatures.
pub const CHECKSUM_DISABLED: u8 = 0;
/// [`GeneralCaps::command_checksum`]: the card checks and writes them.
pub const CHECKSUM_ENABLED: u8 = 3;
/// The P_Keys in a table whose [`GeneralCaps::pkey_table_size`] is 0.
pub const MIN_PKEYS: u16 = 128;
/// The GIDs in a table whose [`GeneralCaps::gid_table_size`] is 0.
pub const MIN_GIDS: u16 = 8;
/// The bit of [`AtomicCaps::qp_sizes`] for operands of 8 bytes.
pub const ATOMIC_SIZE_8: u16 = 1 << 3;
/// [`AtomicCaps::requester_endianness`]: a result of 8 bytes is stored in the host's byte order.
pub const ATOMIC_HOST_ENDIANNESS: u8 = 1;

codes! {
    /// A page of capabilities.
    pub struct CapabilityPage(u16) {
        /// [`GeneralCaps`].
        GENERAL = 0,
        /// [`EthernetCaps`], if [`GeneralCaps::ethernet_offloads`] is set.
        ETHERNET = 1,
        /// [`AtomicCaps`], if [`GeneralCaps::atomic`] is set.
        ATOMIC = 3,
        /// The kinds of flow table, if [`GeneralCaps::nic_flow_table`] is set.
        FLOW_TABLE = 7,
    }
}

codes! {
    /// Which headers a send must have inline.
    pub struct InlineMode(u8) {
        /// Ethernet's.
        L2 = 0,
        /// As [`NicVportContext::min_inline_mode`](super::NicVportContext::min_inline_mode) says.
        BY_VPORT = 1,
        /// None.
        NOT_REQUIRED = 2,
    }
}

impl CapabilityPage {
    /// The modifier with which QUERY_HCA_CAP reads the limits of the page, and SET_HCA_CAP writes it.
    pub const fn maximum(self) -> u16 {
        self.0 << 1
    }

    /// The modifier with which QUERY_HCA_CAP reads what is in force.
    pub const fn current(self) -> u16 {
        self.maximum() | 1
    }
}

layout! {
    /// The general page.
    pub struct GeneralCaps[0x100] {
        /// Log2 of the most WQEs in an SRQ.
        log_max_srq_size: u8 = 0x10[31:24],
        /// Log2 of the most 64-byte blocks in a send queue, and of requests in a receive queue.
        log_max_qp_size: u8 = 0x10[23:16],
        /// Log2 of the most QPs.
        log_max_qps: u8 = 0x10[4:0],
        /// Log2 of the most SRQs.
        log_max_srqs: u8 = 0x14[20:16],
        /// Log2 of the most entries in a CQ.
        log_max_cq_size: u8 = 0x18[23:16],
        /// Log2 of the most CQs.
        log_max_cqs: u8 = 0x18[4:0],
        /// Log2 of the most entries in an EQ.
        log_max_eq_size: u8 = 0x1c[31:24],
        /// Log2 of the most memory keys.
        log_max_mkeys: u8 = 0x1c[21:16],
        /// TEARDOWN_HCA has [`PREPARE_FAST_TEARDOWN`](super::PREPARE_FAST_TEARDOWN).
        fast_teardown: bool = 0x1c[4],
        /// Log2 of the most EQs.
        log_max_eqs: u8 = 0x1c[3:0],
        /// How deep indirect keys may nest.
        max_indirection: u8 = 0x20[31:24],
        /// Log2 of the longest region or window.
        log_max_region_size: u8 = 0x20[22:16],
        /// TEARDOWN_HCA has [`FORCE_TEARDOWN`](super::FORCE_TEARDOWN).
        force_teardown: bool = 0x20[15],
        /// A UMR can start at any translation; see [`UmrControl`](super::UmrControl).
        umr_extended_translation_offset: bool = 0x20[7],
        /// Log2 of the most pages in a fast registration.
        log_max_klm_list_size: u8 = 0x20[5:0],
        /// Log2 of the reads and atomics that a QP may have outstanding.
        log_max_requester_per_qp: u8 = 0x28[21:16],
        /// Log2 of the reads and atomics that a QP may be answering.
        log_max_responder_per_qp: u8 = 0x28[5:0],
        /// A write can be padded to the end of its cache line.
        end_padding: bool = 0x2c[31],
        /// The driver sets it if the host's cache lines are 128 bytes.
        cache_line_128: bool = 0x2c[27],
        /// Log2 of a port's GIDs, in units of [`MIN_GIDS`].
        gid_table_size: u16 = 0x2c[15:0],
        /// A set of queue counters counts packets out of sequence.
        out_of_sequence_counter: bool = 0x30[31],
        /// QUERY_VPORT_COUNTER.
        vport_counters: bool = 0x30[30],
        /// A set of queue counters counts NAKs, duplicates and time-outs.
        retransmission_counters: bool = 0x30[29],
        /// The most sets of queue counters.
        max_counter_sets: u16 = 0x30[25:16],
        /// Log2 of a port's P_Keys, in units of [`MIN_PKEYS`].
        pkey_table_size: u16 = 0x30[15:0],
        /// An InfiniBand port is queried with QUERY_HCA_VPORT_*, not with MAD_IFC.
        ib_virt: bool = 0x34[29],
        /// There is a [`CapabilityPage::FLOW_TABLE`].
        nic_flow_table: bool = 0x34[25],
        /// The longest that the card takes to acknowledge, as InfiniBand encodes it.
        local_ca_ack_delay: u8 = 0x34[20:16],
        /// A set of queue counters counts completions with errors.
        error_counters: bool = 0x34[14],
        /// The ports' link layer.
        port_type: u8 = 0x34[9:8],
        /// The number of ports.
        num_ports: u8 = 0x34[7:0],
        /// Log2 of the largest message.
        log_max_message: u8 = 0x38[28:24],
        /// Bit n is set if a path may have static rate n.
        static_rates: u16 = 0x3c[31:16],
        /// The newest format of CQ entry.
        cqe_version: u8 = 0x3c[3:0],
        /// Checksums and LSO on UD QPs.
        ipoib_offloads: bool = 0x40[27],
        /// A key's page size is fixed, so there is no fast registration.
        fixed_entity_size: bool = 0x40[24],
        /// A UMR cannot change the right to atomics.
        fixed_atomic_access: bool = 0x40[23],
        /// A UMR cannot fill an indirect key.
        no_indirect_umr: bool = 0x40[22],
        /// The fence that a WQE needs after a UMR: 0 for strong, 1 for small, 2 for none.
        umr_fence: u8 = 0x40[21:20],
        /// What the card does about the command queue's signatures.
        command_checksum: u8 = 0x40[15:14],
        /// Small messages can be scattered into the CQE.
        scatter_to_cqe: bool = 0x40[10],
        /// There is a [`CapabilityPage::ETHERNET`].
        ethernet_offloads: bool = 0x40[3],
        /// There is a [`CapabilityPage::ATOMIC`].
        atomic: bool = 0x40[1],
        /// A CQ can ignore overruns.
        cq_ignore_overrun: bool = 0x44[31],
        /// A CQ can be resized.
        cq_resize: bool = 0x44[30],
        /// A CQ's events can be moderated.
        cq_moderation: bool = 0x44[29],
        /// A QP can refuse its own multicasts.
        block_multicast_loopback: bool = 0x44[23],
        /// Automatic path migration.
        apm: bool = 0x44[17],
        /// Memory windows.
        memory_windows: bool = 0x44[14],
        /// Q_Key violations are counted.
        bad_qkey_counter: bool = 0x44[9],
        /// P_Key violations are counted.
        bad_pkey_counter: bool = 0x44[8],
        /// The XRC transport.
        xrc: bool = 0x44[3],
        /// The UD transport.
        ud: bool = 0x44[2],
        /// The UC transport.
        uc: bool = 0x44[1],
        /// The RC transport.
        rc: bool = 0x44[0],
        /// UARs can be 4 KiB whatever the host's page size. The driver sets it to have that.
        uar_4k: bool = 0x48[31],
        /// Log2 of the size of all UARs, in MiB.
        log_uar_area_mib: u8 = 0x48[21:16],
        /// Log2 of the smallest page.
        log_min_page_size: u8 = 0x48[7:0],
        /// A whole WQE can be written to a BlueFlame register.
        blueflame: bool = 0x4c[31],
        /// Log2 of the size of a BlueFlame register.
        log_blueflame_size: u8 = 0x4c[20:16],
        /// The largest send request, in bytes.
        max_send_wqe_size: u16 = 0x50[15:0],
        /// The largest receive request, in bytes.
        max_receive_wqe_size: u16 = 0x54[15:0],
        /// The most QPs in a multicast group.
        max_qps_per_group: u32 = 0x5c[24:0],
        /// Log2 of the most multicast groups.
        log_max_groups: u8 = 0x60[7:0],
        /// Log2 of the most transport domains; 0 if there are none.
        log_max_transport_domains: u8 = 0x64[28:24],
        /// Log2 of the most PDs.
        log_max_pds: u8 = 0x64[20:16],
        /// Log2 of the most XRC domains.
        log_max_xrcds: u8 = 0x64[4:0],
        /// Log2 of the most receive work queues.
        log_max_rqs: u8 = 0x6c[28:24],
        /// Log2 of the most SQs.
        log_max_sqs: u8 = 0x6c[20:16],
        /// Log2 of the most TISes.
        log_max_tises: u8 = 0x6c[4:0],
        /// Log2 of the most RMPs.
        log_max_rmps: u8 = 0x70[28:24],
        /// Log2 of the most RSS tables.
        log_max_rq_tables: u8 = 0x70[20:16],
        /// Log2 of the most entries in one.
        log_max_rq_table_size: u8 = 0x70[12:8],
        /// Log2 of the most entries in the work queue of an SQ or RQ.
        log_max_wq_size: u8 = 0x78[4:0],
        /// The most EQs, if not 0. It then overrides `log_max_eqs`.
        max_eqs: u16 = 0x8c[15:0],
        /// Log2 of a UAR's size in 4 KiB. The driver sets it.
        log_uar_page_size: u16 = 0x90[15:0],
        /// The clock's rate in MHz.
        clock_mhz: u32 = 0x98[31:0],
        /// The same in kHz.
        clock_khz: u32 = 0x9c[31:0],
        /// The UARs in a page of the host, under `uar_4k`.
        uars_per_page: u32 = 0xa4[31:0],
    }

    /// The page of atomics.
    pub struct AtomicCaps[0x100] {
        /// The byte order in which a result is stored: 0 for big-endian. The driver sets it.
        requester_endianness: u8 = 0x08[31:30],
        /// It can be [`ATOMIC_HOST_ENDIANNESS`].
        host_endianness: bool = 0x08[25],
        /// Fetch and add in separate fields.
        masked_fetch_add: bool = 0x10[3],
        /// Compare and swap of chosen bits.
        masked_compare_swap: bool = 0x10[2],
        /// Fetch and add.
        fetch_add: bool = 0x10[1],
        /// Compare and swap.
        compare_swap: bool = 0x10[0],
        /// Bit n is set if a QP has operands of 2^n bytes.
        qp_sizes: u16 = 0x14[15:0],
    }

    /// The page of Ethernet offloads.
    pub struct EthernetCaps[0x100] {
        /// IP, TCP and UDP checksums.
        csum_cap: bool = 0x00[31],
        /// VLAN tags can be stripped.
        vlan_cap: bool = 0x00[30],
        /// Log2 of the largest LSO send, or 0.
        max_lso_cap: u8 = 0x00[20:16],
        /// Which headers a send must have inline.
        inline_mode: InlineMode = 0x00[13:12],
        /// Software parsing: a send may say where its headers are.
        swp: bool = 0x04[31],
        /// Checksums work with it.
        swp_csum: bool = 0x04[30],
        /// LSO works with it.
        swp_lso: bool = 0x04[29],
    }
}
