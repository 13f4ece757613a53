// SPDX-License-Identifier: GPL-2.0

//! Mailboxes of the commands that start and stop a ConnectX.

use super::EthernetSpeed;
use crate::{cmd::FwVersion, layout};

/// [`InitHca::version`].
pub const INIT_HCA_VERSION: u8 = 2;
/// Log2 of the entries in each quarter of the cMPT: for QPs, SRQs, CQs and EQs, in that order.
pub const CMPT_SHIFT: u32 = 24;
/// SENSE_PORT's result for a port with no link. The input modifier is the port.
pub const PORT_TYPE_NONE: u64 = 0;
/// Its result for InfiniBand.
pub const PORT_TYPE_IB: u64 = 1;
/// Its result for Ethernet.
pub const PORT_TYPE_ETHERNET: u64 = 2;
/// MAD_DEMUX's opcode modifier that sets a [`MadDemux`]. The input modifier is the MADs' class.
pub const MAD_DEMUX_CONFIGURE: u8 = 0;
/// The one that asks which MADs the host may not have.
pub const MAD_DEMUX_RESTRICTIONS: u8 = 2;

/// Bits of [`QueryDevCap::bmme_flags`].
pub mod bmme {
    /// Type 2 windows are of kind B.
    pub const WINDOW_TYPE_2B: u32 = 1 << 1;
    /// Local invalidation.
    pub const LOCAL_INVALIDATE: u32 = 1 << 6;
    /// Send with invalidate.
    pub const REMOTE_INVALIDATE: u32 = 1 << 7;
    /// Type 2 windows.
    pub const WINDOW_TYPE_2: u32 = 1 << 9;
    /// The reserved L_Key.
    pub const RESERVED_LKEY: u32 = 1 << 10;
    /// Fast registration.
    pub const FAST_REGISTER: u32 = 1 << 11;
    /// The ports neither filter nor strip the tags of 802.1ad.
    pub const SKIP_OUTER_VLAN: u32 = 1 << 14;
    /// RoCE v2 beside v1.
    pub const ROCE_V2: u32 = 1 << 19;
    /// The ports can be remapped, for bonding.
    pub const PORT_REMAP: u32 = 1 << 24;
    /// A port can receive frames whose FCS is wrong.
    pub const IGNORE_FCS: u32 = 1 << 26;
    /// CONFIG_DEV.
    pub const CONFIG_DEV: u32 = 1 << 29;
}

/// Bits of [`QueryDevCap::flags2`].
pub mod flags2 {
    /// A QP can refuse the frames that its own counter set sent.
    pub const LOOPBACK_SOURCE_CHECK: u32 = 1 << 19;
    /// DUMP_ETH_STATS counts pause frames.
    pub const PAUSE_STATISTICS: u32 = 1 << 28;
}

/// In [`QueryDevCap::flags3`]: INIT_HCA can turn the recoverable error event on.
pub const CABLE_EVENTS: u32 = 1 << 7;
/// In [`QueryDevCap::flags3`]: a MAC address that both ports have stays when one gives it up.
pub const REASSIGNS_MAC: u32 = 1 << 22;

layout! {
    /// QUERY_FW's reply. A BAR is given as half its number.
    pub struct QueryFw[0x100] {
        /// The version, and the size of the firmware area.
        version: FwVersion = 0x00,
        /// The PCI function.
        function: u8 = 0x08[23:16],
        /// The command interface: 2 or 3.
        interface_revision: u16 = 0x08[15:0],
        /// Log2 of the commands that may be in flight.
        log_max_commands: u8 = 0x0c[7:0],
        /// The offset of the register that lowers INTx.
        clear_int: u64 = 0x20[63:0],
        /// Its BAR.
        clear_int_bar: u8 = 0x28[31:30],
        /// The offset of the catastrophic error buffer.
        error_buffer: u64 = 0x30[63:0],
        /// Its size in words.
        error_buffer_words: u32 = 0x38[31:0],
        /// Its BAR.
        error_buffer_bar: u8 = 0x3c[31:30],
        /// The offset of the virtual functions' channel.
        comm_channel: u64 = 0x40[63:0],
        /// Its BAR.
        comm_channel_bar: u8 = 0x48[31:30],
        /// The offset of the 64-bit clock.
        clock: u64 = 0x50[63:0],
        /// Its BAR.
        clock_bar: u8 = 0x58[31:30],
    }

    /// MOD_STAT_CFG's input.
    pub struct ModStatCfg[0x100] {
        /// Use `log_page_size`.
        set_page_size: bool = 0x00[8],
        /// Log2 of the smallest page in 4 KiB.
        log_page_size: u8 = 0x00[7:0],
    }

    /// MOD_STAT_CFG's reply when it is asked for a port's GUID.
    pub struct PortGuid[0x20] {
        /// The high half.
        high: u32 = 0x14[31:0],
        /// The low half.
        low: u32 = 0x1c[31:0],
    }

    /// QUERY_DEV_CAP's reply.
    pub struct QueryDevCap[0x100] {
        /// Log2 of the most WQEs in an SRQ.
        log_max_srq_size: u8 = 0x10[31:24],
        /// Log2 of the most WQEs in a queue.
        log_max_qp_size: u8 = 0x10[23:16],
        /// Log2 of the QPs that firmware keeps.
        log_reserved_qps: u8 = 0x10[11:8],
        /// Log2 of the most QPs.
        log_max_qps: u8 = 0x10[4:0],
        /// Log2 of the SRQs that firmware keeps.
        log_reserved_srqs: u8 = 0x14[31:28],
        /// Log2 of the most SRQs.
        log_max_srqs: u8 = 0x14[20:16],
        /// Log2 of the most entries in a CQ.
        log_max_cq_size: u8 = 0x18[23:16],
        /// Log2 of the CQs that firmware keeps.
        log_reserved_cqs: u8 = 0x18[11:8],
        /// Log2 of the most CQs.
        log_max_cqs: u8 = 0x18[4:0],
        /// Log2 of the most MPT entries.
        log_max_mpts: u8 = 0x1c[21:16],
        /// Log2 of the EQs that firmware keeps.
        log_reserved_eqs: u8 = 0x1c[11:8],
        /// Log2 of the most EQs.
        log_max_eqs: u8 = 0x1c[3:0],
        /// Log2 of the MTT entries that firmware keeps; on Tavor, of segments.
        log_reserved_mtts: u8 = 0x20[31:28],
        /// Log2 of the largest region.
        log_max_region_size: u8 = 0x20[23:16],
        /// Log2 of the MPT entries that firmware keeps.
        log_reserved_mpts: u8 = 0x20[11:8],
        /// Log2 of the most MTT segments.
        log_max_mtt_segs: u8 = 0x20[5:0],
        /// The EQs of all functions; if not 0, QUERY_FUNC gives this one's.
        num_system_eqs: u16 = 0x24[11:0],
        /// Log2 of the reads and atomics that a QP may have outstanding.
        log_max_requester_per_qp: u8 = 0x28[21:16],
        /// Log2 of the reads and atomics that a QP may be answering.
        log_max_responder_per_qp: u8 = 0x28[5:0],
        /// Log2 of the largest LSO send, or 0.
        log_max_gso_size: u8 = 0x2c[20:16],
        /// RSS can hash by XOR.
        rss_xor: bool = 0x2c[13],
        /// RSS can hash by Toeplitz.
        rss_toeplitz: bool = 0x2c[12],
        /// Log2 of the largest RSS table, or 0.
        log_max_rss_table: u8 = 0x2c[11:8],
        /// Log2 of the reads and atomics that the card may be answering.
        log_max_rdma_global: u8 = 0x2c[5:0],
        /// SRQs can be resized.
        resize_srq: bool = 0x30[0],
        /// The longest wait before an ACK, as an exponent of 4.096 µs.
        local_ca_ack_delay: u8 = 0x34[20:16],
        /// The largest MTU, as InfiniBand codes it.
        max_mtu: u8 = 0x34[15:12],
        /// The link widths, as InfiniBand codes them.
        max_port_width: u8 = 0x34[11:8],
        /// The data VLs.
        max_vl: u8 = 0x34[7:4],
        /// The number of ports.
        num_ports: u8 = 0x34[3:0],
        /// Log2 of the longest message.
        log_max_message: u8 = 0x38[28:24],
        /// Log2 of a port's GID table.
        log_max_gids: u8 = 0x38[3:0],
        /// One bit for each static rate code.
        stat_rate_support: u16 = 0x3c[31:16],
        /// Completions can carry the time.
        timestamps: bool = 0x3c[15],
        /// Log2 of a port's P_Key table.
        log_max_pkeys: u8 = 0x3c[3:0],
        /// See [`crate::cmd::cap`].
        flags: u64 = 0x40[63:0],
        /// The UAR pages that firmware keeps.
        reserved_uars: u8 = 0x48[31:28],
        /// Log2 of the UAR area in MiB.
        log_uar_area_mib: u8 = 0x48[21:16],
        /// Log2 of the smallest page.
        log_min_page_size: u8 = 0x48[7:0],
        /// BlueFlame pages follow the UARs.
        blueflame: bool = 0x4c[31],
        /// Log2 of a BlueFlame register's bytes.
        log_blueflame_size: u8 = 0x4c[20:16],
        /// Log2 of the registers in a page.
        log_blueflame_per_page: u8 = 0x4c[13:8],
        /// Log2 of the pages.
        log_blueflame_pages: u8 = 0x4c[5:0],
        /// The most gather entries.
        max_sq_sg: u8 = 0x50[23:16],
        /// The largest send WQE in bytes.
        max_sq_desc_size: u16 = 0x50[15:0],
        /// The most scatter entries; not on Tavor.
        max_rq_sg: u8 = 0x54[23:16],
        /// The largest receive WQE in bytes; not on Tavor.
        max_rq_desc_size: u16 = 0x54[15:0],
        /// SET_PORT takes the interface's address.
        user_mac: bool = 0x5c[26],
        /// Log2 of the most QPs in a multicast group.
        log_max_qps_per_mcg: u8 = 0x60[23:16],
        /// The multicast entries that firmware keeps.
        reserved_mcgs: u8 = 0x60[11:8],
        /// Log2 of the most multicast entries.
        log_max_mcgs: u8 = 0x60[7:0],
        /// The PDs that firmware keeps.
        reserved_pds: u8 = 0x64[31:28],
        /// Log2 of the most PDs.
        log_max_pds: u8 = 0x64[21:16],
        /// The XRC domains that firmware keeps.
        reserved_xrcds: u8 = 0x64[15:12],
        /// Log2 of the most XRC domains.
        log_max_xrcds: u8 = 0x64[4:0],
        /// The counter sets.
        max_counters: u32 = 0x68[31:0],
        /// More capabilities, of Ethernet and SR-IOV; bit 23 lets software prepare a CQ's ring.
        flags2: u32 = 0x70[31:0],
        /// Managed flow steering covers IPoIB.
        flow_steering_ipoib: bool = 0x74[31],
        /// Managed flow steering.
        flow_steering: bool = 0x74[15],
        /// Log2 of the largest steered range of QPs.
        log_max_steering_range: u8 = 0x74[12:8],
        /// The most QPs in a steering entry.
        max_qps_per_steering_entry: u8 = 0x74[7:0],
        /// Changes of the SL-to-VL table send events.
        sl_to_vl_event: bool = 0x78[29],
        /// EQEs can be a cache line apart.
        eqe_stride: bool = 0x78[15],
        /// CQEs can be a cache line apart.
        cqe_stride: bool = 0x78[14],
        /// Bytes in a responder's record of a read or atomic.
        rdmarc_entry_size: u16 = 0x80[31:16],
        /// Bytes in a QP context.
        qpc_entry_size: u16 = 0x80[15:0],
        /// Bytes in an auxiliary QP context.
        auxc_entry_size: u16 = 0x84[31:16],
        /// Bytes in an alternate path context.
        altc_entry_size: u16 = 0x84[15:0],
        /// Bytes in an EQ context.
        eqc_entry_size: u16 = 0x88[31:16],
        /// Bytes in a CQ context.
        cqc_entry_size: u16 = 0x88[15:0],
        /// Bytes in an SRQ context.
        srqc_entry_size: u16 = 0x8c[31:16],
        /// Bytes in a cMPT entry.
        cmpt_entry_size: u16 = 0x8c[15:0],
        /// Bytes in an MTT entry; not on Tavor.
        mtt_entry_size: u16 = 0x90[31:16],
        /// Bytes in an MPT entry; not on Tavor.
        mpt_entry_size: u16 = 0x90[15:0],
        /// See [`bmme`].
        bmme_flags: u32 = 0x94[31:0],
        /// The L_Key that stands for bus addresses.
        reserved_lkey: u32 = 0x98[31:0],
        /// More capabilities, such as [`CABLE_EVENTS`] and [`super::DIAGNOSTICS_BY_PORT`].
        flags3: u32 = 0x9c[31:0],
        /// The most context memory in bytes; not on Tavor.
        max_icm_size: u64 = 0xa0[63:0],
        /// MAD_DEMUX.
        mad_demux: bool = 0xb0[0],
        /// The clock's page may be mapped into processes.
        map_clock_to_user: bool = 0xc0[23],
    }

    /// QUERY_PORT's reply.
    pub struct QueryPort[0x100] {
        /// The link is up.
        link_up: bool = 0x00[31],
        /// Ethernet: autonegotiation has ended.
        autonegotiated: bool = 0x00[30],
        /// Sense the port's type by default.
        default_sense: bool = 0x00[28],
        /// Ethernet is the suggested type.
        suggest_ethernet: bool = 0x00[27],
        /// It can be Ethernet.
        ethernet: bool = 0x00[25],
        /// It can be InfiniBand.
        infiniband: bool = 0x00[24],
        /// Ethernet: autonegotiation is on.
        autonegotiation: bool = 0x00[23],
        /// The largest MTU, as InfiniBand codes it.
        max_mtu: u8 = 0x00[19:16],
        /// The largest Ethernet MTU.
        ethernet_mtu: u16 = 0x00[15:0],
        /// The Ethernet link's speed.
        ethernet_speed: EthernetSpeed = 0x04[22:16],
        /// The link widths.
        max_port_width: u8 = 0x04[11:8],
        /// Log2 of the GID table.
        log_max_gids: u8 = 0x04[7:4],
        /// Log2 of the P_Key table.
        log_max_pkeys: u8 = 0x04[3:0],
        /// Log2 of the VLAN table.
        log_max_vlans: u8 = 0x08[15:12],
        /// Log2 of the MAC table.
        log_max_macs: u8 = 0x08[11:8],
        /// The data VLs.
        max_vl: u8 = 0x08[3:0],
        /// The MAC address.
        mac: u64 = 0x10[47:0],
        /// Ethernet: 1 to 0xc for optics, 0x80 and 0 for copper.
        transceiver: u8 = 0x18[31:24],
    }

    /// QUERY_FUNC's reply.
    pub struct QueryFunc[0x100] {
        /// The EQs that firmware keeps.
        reserved_eqs: u16 = 0x04[31:16],
        /// This function's EQs.
        max_eqs: u16 = 0x04[15:0],
        /// The UARs that firmware keeps.
        reserved_uars: u8 = 0x08[3:0],
    }

    /// INIT_HCA's input, and QUERY_HCA's reply. A base that shares its word with a size is in units
    /// of 256 bytes.
    pub struct InitHca[0x200] {
        /// [`INIT_HCA_VERSION`].
        version: u8 = 0x00[31:24],
        /// QUERY_HCA: the clock's frequency.
        core_clock_mhz: u16 = 0x0c[31:16],
        /// Log2 of the host's cache line in 16 bytes.
        log_cache_line: u8 = 0x0c[15:13],
        /// Use `log_cache_line`.
        cache_line_valid: bool = 0x0c[12],
        /// RSS spreads IP fragments.
        rss_ip_fragments: bool = 0x14[13],
        /// Use managed flow steering in place of the multicast table.
        flow_steering: bool = 0x14[6],
        /// Turn counter sets on.
        counters: bool = 0x14[4],
        /// Turn IP checksums on.
        ipoib_checksum: bool = 0x14[3],
        /// Turn quality of service on.
        qos: bool = 0x14[2],
        /// The host is big-endian.
        big_endian: bool = 0x14[1],
        /// Check the port of address vectors.
        check_av_port: bool = 0x14[0],
        /// Report bad cables.
        recoverable_error_event: bool = 0x18[31],
        /// The QP contexts.
        qpc_base: u64 = 0x30[63:8],
        /// Log2 of their number.
        log_qps: u8 = 0x34[7:0],
        /// The SRQ contexts.
        srqc_base: u64 = 0x48[63:8],
        /// Log2 of their number.
        log_srqs: u8 = 0x4c[7:0],
        /// The CQ contexts.
        cqc_base: u64 = 0x50[63:8],
        /// Log2 of their number.
        log_cqs: u8 = 0x54[7:0],
        /// CQEs have 64 bytes.
        cqe_64: bool = 0x58[30],
        /// EQEs have 64 bytes.
        eqe_64: bool = 0x58[29],
        /// If not 0, log2 of the step between EQEs in 32 bytes.
        log_eqe_stride: u8 = 0x58[6:4],
        /// If not 0, log2 of the step between CQEs in 32 bytes.
        log_cqe_stride: u8 = 0x58[2:0],
        /// The alternate path contexts.
        altc_base: u64 = 0x60[63:0],
        /// The auxiliary QP contexts.
        auxc_base: u64 = 0x70[63:0],
        /// The EQ contexts.
        eqc_base: u64 = 0x80[63:8],
        /// Log2 of their number; 0x1f defers to `num_system_eqs`.
        log_eqs: u8 = 0x84[7:0],
        /// The EQs of all functions.
        num_system_eqs: u16 = 0x88[11:0],
        /// The responder's records of reads and atomics.
        rdmarc_base: u64 = 0x90[63:8],
        /// Log2 of the records of one QP.
        log_rdmarc_per_qp: u8 = 0x94[7:0],
        /// The multicast table.
        mc_base: u64 = 0xc0[63:0],
        /// Log2 of an entry's bytes.
        log_mc_entry_size: u8 = 0xd0[4:0],
        /// Log2 of the entries that the hash reaches.
        log_mc_hash_size: u8 = 0xd4[4:0],
        /// B0 steering, which Ethernet ports use for unicast addresses.
        unicast_steering: bool = 0xd8[27],
        /// Log2 of all entries.
        log_mc_table_size: u8 = 0xd8[4:0],
        /// The dMPT.
        mpt_base: u64 = 0xf0[63:0],
        /// Turn memory windows on.
        windows: bool = 0xf8[31],
        /// Log2 of the dMPT's entries.
        log_mpts: u8 = 0xf8[7:0],
        /// The MTT.
        mtt_base: u64 = 0x100[63:0],
        /// The cMPT.
        cmpt_base: u64 = 0x108[63:0],
        /// Log2 of the number of UARs.
        log_uars: u8 = 0x128[15:8],
        /// Log2 of a UAR in 4 KiB pages.
        log_uar_page_size: u8 = 0x128[7:0],
        /// The driver's name, for firmware that asks.
        driver_version: [u8; 64] = 0x140,
        /// The parameters of managed flow steering.
        steering: [u8; 48] = 0x1d0,
    }

    /// MAD_DEMUX's input and reply: for each method, a bit for each attribute that the firmware
    /// keeps from the host. It has other masks, so a driver gives back the very bytes that it got.
    pub struct MadDemux[0x100] {
        /// Set.
        set: u32 = 0x10[31:0],
        /// GetResp.
        get_response: u32 = 0x20[31:0],
        /// Trap.
        trap: u32 = 0x40[31:0],
        /// TrapRepress.
        trap_repress: u32 = 0x70[31:0],
    }

    /// SET_PORT's input for an InfiniBand port.
    pub struct SetPort[0x100] {
        /// Use `link_speed_supported`.
        set_link_speed: bool = 0x00[28],
        /// Use `mtu_cap`.
        set_mtu_cap: bool = 0x00[22],
        /// Use `vl_cap`.
        set_vl_cap: bool = 0x00[21],
        /// Use `pkey_table_size`.
        set_pkey_table_size: bool = 0x00[20],
        /// Use `gid_table_size`.
        set_gid_table_size: bool = 0x00[19],
        /// The largest MTU.
        mtu_cap: u8 = 0x00[15:12],
        /// The number of data VLs; EXCEED_LIM if they do not fit with that MTU.
        vl_cap: u8 = 0x00[7:4],
        /// Reset the capability mask.
        reset_capability_mask: bool = 0x00[1],
        /// Clear the Q_Key violation counter.
        reset_qkey_violations: bool = 0x00[0],
        /// The port's capabilities.
        capability_mask: u32 = 0x04[31:0],
        /// The size of the P_Key table.
        pkey_table_size: u16 = 0x28[31:16],
        /// The size of the GID table.
        gid_table_size: u16 = 0x28[15:0],
        /// The link speeds, as InfiniBand codes them.
        link_speed_supported: u8 = 0x70[7:4],
    }
}

impl MadDemux {
    /// Whether these restrictions are those of secure host mode.
    pub fn is_secure_host(&self) -> bool {
        ![self.set, self.get_response, self.trap, self.trap_repress].contains(&0)
    }
}
