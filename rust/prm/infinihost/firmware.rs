// SPDX-License-Identifier: GPL-2.0

//! Mailboxes of the commands that start and stop an InfiniHost.

use crate::{cmd::FwVersion, codes::codes, layout};

codes! {
    /// What kind of catastrophic error a card has had.
    pub struct ErrorType(u8) {
        /// An internal error.
        INTERNAL = 0,
        /// An error on the host's bus.
        UPLINK_BUS = 3,
        /// A data error in attached memory.
        DDR_DATA = 4,
        /// An internal parity error.
        INTERNAL_PARITY = 5,
    }
}

layout! {
    /// The first word of the catastrophic error buffer.
    pub struct CatastrophicError[4] {
        /// What failed.
        kind: ErrorType = 0x00[31:24],
    }

    /// QUERY_FW's reply. Its addresses are bus addresses as the card sees them: only the offset
    /// within the BAR counts.
    pub struct QueryFw[0x100] {
        /// The version, and the size of the firmware area.
        version: FwVersion = 0x00,
        /// Log2 of the commands that may be in flight.
        log_max_commands: u8 = 0x0c[7:0],
        /// Commands may be posted by doorbell.
        command_doorbells: bool = 0x10[0],
        /// Tavor: the firmware's first byte in attached memory. Mem-free: the register that lowers
        /// INTx.
        fw_start_or_clear_int: u64 = 0x20[63:0],
        /// Tavor: the firmware's last byte.
        fw_end: u64 = 0x28[63:0],
        /// The catastrophic error buffer, in BAR 0.
        error_buffer: u64 = 0x30[63:0],
        /// Its size in words.
        error_buffer_words: u32 = 0x38[31:0],
        /// Mem-free: the EQ arm register, in BAR 0.
        eq_arm_base: u64 = 0x40[63:0],
        /// Mem-free: the EQ consumer indexes, in BAR 0.
        eq_set_ci_base: u64 = 0x48[63:0],
        /// Eight big-endian 16-bit offsets from `doorbell_base`, one for each word of a command.
        doorbell_offsets: [u8; 16] = 0x50,
        /// The command doorbell, in BAR 2.
        doorbell_base: u64 = 0x60[63:0],
    }

    /// The reply of QUERY_DDR and of ENABLE_LAM.
    pub struct QueryDdr[0x100] {
        /// The first byte of attached memory.
        start: u64 = 0x00[63:0],
        /// Its last byte.
        end: u64 = 0x08[63:0],
        /// It is not behind a BAR.
        hidden: bool = 0x10[4],
        /// Its error correction.
        ecc: u8 = 0x10[1:0],
    }

    /// SYS_EN's immediate result when attached memory fails.
    pub struct DdrError[8] {
        /// What failed.
        syndrome: u8 = 0x04[9:6],
        /// The module's socket.
        socket: u8 = 0x04[5:4],
        /// The module's I2C address.
        slave_address: u8 = 0x04[3:1],
        /// The module's description came from flash, not from the module.
        spd_from_nvmem: bool = 0x04[0],
    }

    /// QUERY_DEV_LIM's reply.
    pub struct QueryDevLim[0x100] {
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
        /// Log2 of the end-to-end contexts that firmware keeps.
        log_reserved_eecs: u8 = 0x14[11:8],
        /// Log2 of the most end-to-end contexts.
        log_max_eecs: u8 = 0x14[4:0],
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
        log_max_eqs: u8 = 0x1c[2:0],
        /// Log2 of the MTT entries that firmware keeps; on Tavor, of segments.
        log_reserved_mtts: u8 = 0x20[31:28],
        /// Log2 of the largest region.
        log_max_region_size: u8 = 0x20[23:16],
        /// Log2 of the MPT entries that firmware keeps.
        log_reserved_mpts: u8 = 0x20[11:8],
        /// Log2 of the most MTT segments.
        log_max_mtt_segs: u8 = 0x20[5:0],
        /// Tavor: log2 of the most address vectors.
        log_max_avs: u8 = 0x24[5:0],
        /// Log2 of the reads and atomics that a QP may have outstanding.
        log_max_requester_per_qp: u8 = 0x28[21:16],
        /// Log2 of the reads and atomics that a QP may be answering.
        log_max_responder_per_qp: u8 = 0x28[5:0],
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
        /// Log2 of a port's GID table.
        log_max_gids: u8 = 0x38[3:0],
        /// One bit for each static rate code.
        stat_rate_support: u16 = 0x3c[31:16],
        /// Log2 of a port's P_Key table.
        log_max_pkeys: u8 = 0x3c[3:0],
        /// See [`crate::cmd::cap`].
        flags: u32 = 0x44[31:0],
        /// The UAR pages that firmware keeps.
        reserved_uars: u8 = 0x48[31:28],
        /// Log2 of the UAR area in MiB.
        log_uar_area_mib: u8 = 0x48[21:16],
        /// Log2 of the smallest page.
        log_min_page_size: u8 = 0x48[7:0],
        /// The most gather entries.
        max_sq_sg: u8 = 0x50[23:16],
        /// The largest send WQE in bytes.
        max_sq_desc_size: u16 = 0x50[15:0],
        /// The most scatter entries; not on Tavor.
        max_rq_sg: u8 = 0x54[23:16],
        /// The largest receive WQE in bytes; not on Tavor.
        max_rq_desc_size: u16 = 0x54[15:0],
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
        /// The reliable datagram domains that firmware keeps.
        reserved_rdds: u8 = 0x64[15:12],
        /// Log2 of the most reliable datagram domains.
        log_max_rdds: u8 = 0x64[5:0],
        /// Bytes in an end-to-end context.
        eec_entry_size: u16 = 0x80[31:16],
        /// Bytes in a QP context.
        qpc_entry_size: u16 = 0x80[15:0],
        /// Bytes in an extended end-to-end context.
        eeec_entry_size: u16 = 0x84[31:16],
        /// Bytes in an extended QP context.
        eqpc_entry_size: u16 = 0x84[15:0],
        /// Bytes in an EQ context.
        eqc_entry_size: u16 = 0x88[31:16],
        /// Bytes in a CQ context.
        cqc_entry_size: u16 = 0x88[15:0],
        /// Bytes in an SRQ context.
        srqc_entry_size: u16 = 0x8c[31:16],
        /// Bytes of scratch space for a UAR.
        uar_scratch_entry_size: u16 = 0x8c[15:0],
        /// Bytes in an MTT entry; not on Tavor.
        mtt_entry_size: u16 = 0x90[31:16],
        /// Bytes in an MPT entry; not on Tavor.
        mpt_entry_size: u16 = 0x90[15:0],
        /// Mem-free: log2 of the longest page list.
        log_max_pbl_size: u8 = 0x94[13:8],
        /// Mem-free: the memory management extensions.
        bmme_flags: u8 = 0x94[7:0],
        /// The L_Key that stands for bus addresses.
        reserved_lkey: u32 = 0x98[31:0],
        /// Mem-free: attached memory is needed.
        lam_required: bool = 0x9c[0],
        /// The most context memory in bytes; not on Tavor.
        max_icm_size: u64 = 0xa0[63:0],
    }

    /// INIT_HCA's input, and QUERY_HCA's reply. A base that shares its word with a size is in units
    /// of 256 bytes.
    pub struct InitHca[0x200] {
        /// Sinai: bit 23 of each key's index repeats bit 3.
        sinai_key_optimization: bool = 0x0c[0],
        /// 7 turns IP checksums on.
        ipoib_checksum: u8 = 0x14[5:3],
        /// The host is big-endian.
        big_endian: bool = 0x14[1],
        /// Check the port of address vectors.
        check_av_port: bool = 0x14[0],
        /// The QP contexts.
        qpc_base: u64 = 0x30[63:8],
        /// Log2 of their number.
        log_qps: u8 = 0x34[7:0],
        /// The end-to-end contexts.
        eec_base: u64 = 0x40[63:8],
        /// Log2 of their number.
        log_eecs: u8 = 0x44[7:0],
        /// The SRQ contexts.
        srqc_base: u64 = 0x48[63:8],
        /// Log2 of their number.
        log_srqs: u8 = 0x4c[7:0],
        /// The CQ contexts.
        cqc_base: u64 = 0x50[63:8],
        /// Log2 of their number.
        log_cqs: u8 = 0x54[7:0],
        /// The extended QP contexts.
        eqpc_base: u64 = 0x60[63:0],
        /// The extended end-to-end contexts.
        eeec_base: u64 = 0x70[63:0],
        /// The EQ contexts.
        eqc_base: u64 = 0x80[63:8],
        /// Log2 of their number.
        log_eqs: u8 = 0x84[7:0],
        /// The responder's records of reads and atomics.
        rdb_base: u64 = 0x90[63:0],
        /// The multicast table.
        mc_base: u64 = 0xc0[63:0],
        /// Log2 of an entry's bytes.
        log_mc_entry_size: u16 = 0xd0[15:0],
        /// The entries that the hash reaches.
        mc_hash_size: u16 = 0xd4[15:0],
        /// Log2 of all entries.
        log_mc_table_size: u8 = 0xd8[7:0],
        /// The MPT.
        mpt_base: u64 = 0xf0[63:0],
        /// Tavor: log2 of an MTT segment in 64 bytes.
        log_mtt_seg_size: u8 = 0xf8[23:16],
        /// Log2 of the MPT's entries.
        log_mpts: u8 = 0xf8[7:0],
        /// The MTT.
        mtt_base: u64 = 0x100[63:0],
        /// Mem-free: log2 of a UAR's doorbell records in 4 KiB pages.
        log_uarc_pages: u8 = 0x128[23:16],
        /// Mem-free: log2 of the number of UARs.
        log_uars: u8 = 0x128[15:8],
        /// Log2 of a UAR in 4 KiB pages.
        log_uar_page_size: u8 = 0x128[7:0],
        /// The UARs' scratch space.
        uar_scratch_base: u64 = 0x130[63:0],
        /// Mem-free: the doorbell records.
        uarc_base: u64 = 0x138[63:0],
    }

    /// INIT_IB's input.
    pub struct InitIb[56] {
        /// Use `system_image_guid`.
        set_system_image_guid: bool = 0x00[18],
        /// Use `node_guid`.
        set_node_guid: bool = 0x00[17],
        /// Use `guid0`.
        set_guid0: bool = 0x00[16],
        /// The largest MTU.
        mtu_cap: u8 = 0x00[15:12],
        /// The link widths.
        port_width: u8 = 0x00[11:8],
        /// The data VLs.
        vl_cap: u8 = 0x00[7:4],
        /// The size of the GID table.
        max_gids: u16 = 0x04[15:0],
        /// The size of the P_Key table.
        max_pkeys: u16 = 0x08[15:0],
        /// The port's GUID.
        guid0: u64 = 0x10[63:0],
        /// The node's GUID.
        node_guid: u64 = 0x18[63:0],
        /// The system image's GUID.
        system_image_guid: u64 = 0x20[63:0],
    }

    /// SET_IB's input.
    pub struct SetIb[0x40] {
        /// Use `system_image_guid`.
        set_system_image_guid: bool = 0x00[18],
        /// Clear the Q_Key violation counter.
        reset_qkey_violations: bool = 0x00[0],
        /// The port's capabilities.
        capability_mask: u32 = 0x04[31:0],
        /// The system image's GUID.
        system_image_guid: u64 = 0x08[63:0],
    }
}
