// SPDX-License-Identifier: GPL-2.0

//! The firmware command interface, and the mailboxes that both families share.

use crate::{codes::codes, layout};

/// The offset of the [`Hcr`] in BAR 0.
pub const HCR_BASE: usize = 0x80680;
/// The offset of [`Hcr::out_param`] in the HCR.
pub const HCR_OUT_PARAM: usize = 0x0c;
/// The offset of [`Hcr::control`] in the HCR.
pub const HCR_CONTROL: usize = 0x18;
/// The words of a command doorbell: the seven of the HCR, then a zero.
pub const DOORBELL_WORDS: usize = 8;
/// The token of a polled command.
pub const POLL_TOKEN: u16 = 0xffff;
/// The size and alignment of a mailbox.
pub const MAILBOX_SIZE: usize = 4096;
/// Log2 of the page in which firmware counts memory.
pub const ICM_PAGE_SHIFT: u32 = 12;
/// The input modifier of a NOP that ends as soon as it can.
pub const NOP_AT_ONCE: u32 = 0x1f;
/// In MAP_EQ's input modifier: withdraw the events.
pub const MAP_EQ_UNMAP: u32 = 1 << 31;
/// In RTS2SQD_QP's input modifier: send an event once drained.
pub const SQD_EVENT: u32 = 1 << 31;
/// The bit that makes an MTT entry, a big-endian bus address, valid.
pub const MTT_PRESENT: u64 = 1;
/// In MAD_IFC's opcode modifier: skip the M_Key check.
pub const MAD_IFC_IGNORE_MKEY: u8 = 1;
/// In MAD_IFC's opcode modifier: skip the B_Key check.
pub const MAD_IFC_IGNORE_BKEY: u8 = 2;
/// In MAD_IFC's opcode modifier: a [`MadSource`] follows the MAD.
pub const MAD_IFC_EXTENDED: u8 = 4;

codes! {
    /// A firmware command. Where the families name one differently, both names are given.
    pub struct Opcode(u16) {
        /// Starts Tavor firmware.
        SYS_EN = 0x001,
        /// Stops Tavor firmware.
        SYS_DIS = 0x002,
        /// Reports the limits; QUERY_DEV_CAP on ConnectX.
        QUERY_DEV_LIM = 0x003,
        /// Reports the firmware's version and registers.
        QUERY_FW = 0x004,
        /// Reports the attached memory.
        QUERY_DDR = 0x005,
        /// Reports the board.
        QUERY_ADAPTER = 0x006,
        /// Places the context tables and opens the card.
        INIT_HCA = 0x007,
        /// Closes the card.
        CLOSE_HCA = 0x008,
        /// Brings a port up; INIT_PORT on ConnectX.
        INIT_IB = 0x009,
        /// Takes a port down; CLOSE_PORT on ConnectX.
        CLOSE_IB = 0x00a,
        /// Reports what INIT_HCA set.
        QUERY_HCA = 0x00b,
        /// Changes a port; SET_PORT on ConnectX.
        SET_IB = 0x00c,
        /// Gives the card a region or window.
        SW2HW_MPT = 0x00d,
        /// Reads an MPT entry.
        QUERY_MPT = 0x00e,
        /// Takes a region or window back.
        HW2SW_MPT = 0x00f,
        /// Reads MTT entries.
        READ_MTT = 0x010,
        /// Writes MTT entries.
        WRITE_MTT = 0x011,
        /// Steers event types to an EQ.
        MAP_EQ = 0x012,
        /// Gives the card an EQ.
        SW2HW_EQ = 0x013,
        /// Takes an EQ back.
        HW2SW_EQ = 0x014,
        /// Reads an EQ context.
        QUERY_EQ = 0x015,
        /// Gives the card a CQ.
        SW2HW_CQ = 0x016,
        /// Takes a CQ back.
        HW2SW_CQ = 0x017,
        /// Reads a CQ context.
        QUERY_CQ = 0x018,
        /// Reset to Init.
        RST2INIT_QP = 0x019,
        /// Init to Ready to Receive.
        INIT2RTR_QP = 0x01a,
        /// Ready to Receive to Ready to Send.
        RTR2RTS_QP = 0x01b,
        /// Changes a QP that is Ready to Send.
        RTS2RTS_QP = 0x01c,
        /// Send Queue Error to Ready to Send.
        SQERR2RTS_QP = 0x01d,
        /// Any state to Error.
        TO_ERR_QP = 0x01e,
        /// Drains the send queue.
        RTS2SQD_QP = 0x01f,
        /// Resumes a drained send queue.
        SQD2RTS_QP = 0x020,
        /// Any state to Reset.
        TO_RST_QP = 0x021,
        /// Reads a QP context.
        QUERY_QP = 0x022,
        /// Says which QPs are QP0 and QP1.
        CONF_SPECIAL_QP = 0x023,
        /// Passes a MAD to the port's agents.
        MAD_IFC = 0x024,
        /// Reads a multicast entry.
        READ_MGM = 0x025,
        /// Writes a multicast entry.
        WRITE_MGM = 0x026,
        /// Hashes a multicast GID.
        MGID_HASH = 0x027,
        /// Reads the firmware's trace settings.
        QUERY_DEBUG_MSG = 0x02a,
        /// Changes the firmware's trace settings.
        SET_DEBUG_MSG = 0x02b,
        /// Resizes a CQ; MODIFY_CQ on ConnectX, where it also sets moderation.
        RESIZE_CQ = 0x02c,
        /// Changes a QP in Init.
        INIT2INIT_QP = 0x02d,
        /// Reads or writes attached memory.
        ACCESS_DDR = 0x02e,
        /// Drops cached MTT entries.
        SYNC_TPT = 0x02f,
        /// Reads diagnostic counters.
        DIAG_RPRT = 0x030,
        /// Does nothing.
        NOP = 0x031,
        /// Pauses a QP.
        SUSPEND_QP = 0x032,
        /// Resumes a QP.
        UNSUSPEND_QP = 0x033,
        /// Overrides the configuration in flash.
        MOD_STAT_CFG = 0x034,
        /// Gives the card an SRQ.
        SW2HW_SRQ = 0x035,
        /// Takes an SRQ back.
        HW2SW_SRQ = 0x036,
        /// Reads an SRQ context.
        QUERY_SRQ = 0x037,
        /// Changes a drained QP.
        SQD2SQD_QP = 0x038,
        /// Sets device-wide options.
        CONFIG_DEV = 0x03a,
        /// Sets an SRQ's limit.
        ARM_SRQ = 0x040,
        /// Reports a ConnectX port's limits.
        QUERY_PORT = 0x043,
        /// Sets the VLANs that an Ethernet port admits.
        SET_VLAN_FLTR = 0x047,
        /// Sets the multicast addresses that an Ethernet port admits.
        SET_MCAST_FLTR = 0x048,
        /// Reads or clears an Ethernet port's counters.
        DUMP_ETH_STATS = 0x049,
        /// Reports what a ConnectX port is cabled to.
        SENSE_PORT = 0x04d,
        /// Reads or clears a counter set.
        QUERY_IF_STAT = 0x054,
        /// Reports a PCI function's share of EQs and UARs.
        QUERY_FUNC = 0x056,
        /// Sets the node description.
        SET_NODE = 0x05a,
        /// Reads or sets which MADs from the wire the firmware answers without the host.
        MAD_DEMUX = 0x203,
        /// Starts firmware in the area that MAP_FA gave.
        RUN_FW = 0xff6,
        /// Turns attached memory off.
        DISABLE_LAM = 0xff7,
        /// Turns attached memory on.
        ENABLE_LAM = 0xff8,
        /// Takes context memory back.
        UNMAP_ICM = 0xff9,
        /// Gives context memory.
        MAP_ICM = 0xffa,
        /// Takes the auxiliary memory back.
        UNMAP_ICM_AUX = 0xffb,
        /// Gives auxiliary memory.
        MAP_ICM_AUX = 0xffc,
        /// Sets the size of context memory, and reports the auxiliary pages needed.
        SET_ICM_SIZE = 0xffd,
        /// Stops firmware and takes its area back.
        UNMAP_FA = 0xffe,
        /// Gives firmware its area.
        MAP_FA = 0xfff,
    }
}

impl Opcode {
    /// What ConnectX calls the command, if that is not InfiniHost's name for it.
    pub const fn connectx_name(self) -> Option<&'static str> {
        Some(match self {
            Self::QUERY_DEV_LIM => "QUERY_DEV_CAP",
            Self::INIT_IB => "INIT_PORT",
            Self::CLOSE_IB => "CLOSE_PORT",
            Self::SET_IB => "SET_PORT",
            Self::RESIZE_CQ => "MODIFY_CQ",
            Self::READ_MGM => "READ_MCG",
            Self::WRITE_MGM => "WRITE_MCG",
            _ => return None,
        })
    }
}

codes! {
    /// How a command ended.
    pub struct Status(u8) {
        /// It worked.
        OK = 0x00,
        /// The card failed.
        INTERNAL_ERR = 0x01,
        /// The opcode or its modifier is unknown.
        BAD_OP = 0x02,
        /// A parameter is out of range.
        BAD_PARAM = 0x03,
        /// The card is at the wrong stage.
        BAD_SYS_STATE = 0x04,
        /// The object is reserved or absent.
        BAD_RESOURCE = 0x05,
        /// The object is in use.
        RESOURCE_BUSY = 0x06,
        /// Attached memory failed.
        DDR_MEM_ERR = 0x07,
        /// A limit would be passed.
        EXCEED_LIM = 0x08,
        /// The object has the wrong state or owner.
        BAD_RES_STATE = 0x09,
        /// The index is outside its table.
        BAD_INDEX = 0x0a,
        /// The flash image is corrupt.
        BAD_NVMEM = 0x0b,
        /// Context memory is missing.
        ICM_ERROR = 0x0c,
        /// The QP is in another state.
        BAD_QP_STATE = 0x10,
        /// An address or size is wrong.
        BAD_SEG_PARAM = 0x20,
        /// Windows are bound to the region.
        REG_BOUND = 0x21,
        /// There is no attached memory.
        LAM_NOT_PRE = 0x22,
        /// The MAD was dropped.
        BAD_PKT = 0x30,
        /// The CQ holds more entries than the new size.
        BAD_SIZE = 0x40,
        /// The command needs SR-IOV.
        MULTI_FUNC_REQ = 0x50,
    }
}

layout! {
    /// The last word of the HCR. Writing it posts the command.
    pub struct Control[4] {
        /// How a polled command ended.
        status: Status = 0x00[31:24],
        /// The card owns the HCR.
        go: bool = 0x00[23],
        /// Report the end with an event.
        event: bool = 0x00[22],
        /// ConnectX: 1 in the first command after reset, then alternating.
        toggle: bool = 0x00[21],
        /// The opcode modifier.
        op_modifier: u8 = 0x00[15:12],
        /// The command.
        opcode: Opcode = 0x00[11:0],
    }

    /// The command register. It takes only 32-bit accesses.
    pub struct Hcr[0x1c] {
        /// A value, or the input mailbox's bus address.
        in_param: u64 = 0x00[63:0],
        /// The input modifier.
        in_modifier: u32 = 0x08[31:0],
        /// The output mailbox's bus address, or the immediate result.
        out_param: u64 = 0x0c[63:0],
        /// Comes back in the event.
        token: u16 = 0x14[31:16],
        /// Written last.
        control: Control = 0x18,
    }

    /// One block of host memory in MAP_FA, MAP_ICM_AUX or MAP_ICM.
    pub struct MapEntry[16] {
        /// Where it lies in context memory; MAP_ICM only.
        icm_address: u64 = 0x00[63:0],
        /// Its bus address in 4 KiB pages, a multiple of its size.
        page: u64 = 0x08[63:12],
        /// Log2 of its size in 4 KiB pages.
        log_pages: u8 = 0x0c[4:0],
    }

    /// The start of WRITE_MTT's mailbox. The entries follow.
    pub struct WriteMtt[16] {
        /// The first entry's address in card or context memory.
        address: u64 = 0x00[63:0],
    }

    /// The start of QUERY_FW's reply in every family.
    pub struct FwVersion[8] {
        /// The 4 KiB pages that MAP_FA must give; not on Tavor.
        fw_pages: u16 = 0x00[31:16],
        /// The version's first number.
        major: u16 = 0x00[15:0],
        /// Its third.
        subminor: u16 = 0x04[31:16],
        /// Its second.
        minor: u16 = 0x04[15:0],
    }

    /// QUERY_ADAPTER's reply.
    pub struct QueryAdapter[0x100] {
        /// The vendor; Tavor only.
        vendor_id: u32 = 0x00[31:0],
        /// The device; Tavor only.
        device_id: u32 = 0x04[31:0],
        /// The revision; Tavor only.
        revision_id: u32 = 0x08[31:0],
        /// The bit of the clear register that lowers INTx.
        inta_pin: u8 = 0x10[31:24],
        /// [`TOPSPIN_SIGNATURE`] on a Topspin board.
        signature1: u16 = 0x20[31:16],
        /// A Topspin board's id, ended by a NUL.
        topspin_board_id: [u8; 64] = 0x40,
        /// Any other board's id, with the bytes of each word reversed. A Topspin board has its
        /// second signature in the last two bytes.
        board_id: [u8; 16] = 0xf0,
    }

    /// Where a MAD came from. It follows the MAD in MAD_IFC's mailbox.
    pub struct MadSource[0x100] {
        /// The QP that received it.
        my_qpn: u32 = 0x00[23:0],
        /// The QP that sent it.
        remote_qpn: u32 = 0x08[23:0],
        /// Its service level.
        sl: u8 = 0x0c[31:28],
        /// It had a GRH.
        grh_present: bool = 0x0c[23],
        /// The low bits of its DLID.
        path_bits: u8 = 0x0c[22:16],
        /// Its SLID; ConnectX has it only in bits 31:16 of the input modifier.
        remote_lid: u16 = 0x0c[15:0],
        /// Its P_Key's index.
        pkey_index: u16 = 0x10[15:0],
        /// Its GRH.
        grh: [u8; 40] = 0x40,
    }

    /// The start of a multicast entry. [`MgmMember`]s fill the rest.
    pub struct Mgm[0x20] {
        /// The next entry of the hash chain, or 0.
        next_index: u32 = 0x00[31:6],
        /// ConnectX: 0 for InfiniBand and RoCE, 1 for Ethernet.
        protocol: u8 = 0x04[31:30],
        /// ConnectX: the number of members.
        members: u32 = 0x04[23:0],
        /// The group; zero in a free entry.
        gid: [u8; 16] = 0x10,
    }

    /// A QP in a multicast group.
    pub struct MgmMember[4] {
        /// InfiniHost: the slot is in use.
        valid: bool = 0x00[31],
        /// ConnectX: the QP does not get its own packets.
        block_loopback: bool = 0x00[30],
        /// The QP.
        qpn: u32 = 0x00[23:0],
    }
}

/// Marks the vendor data of a Topspin board.
pub const TOPSPIN_SIGNATURE: u16 = 0x5ad;

/// Bits of `flags` in QUERY_DEV_LIM and QUERY_DEV_CAP. Those above 31 are ConnectX's.
pub mod cap {
    /// Reliable connections.
    pub const RC: u64 = 1 << 0;
    /// Unreliable connections.
    pub const UC: u64 = 1 << 1;
    /// Unreliable datagrams.
    pub const UD: u64 = 1 << 2;
    /// XRC on ConnectX; reliable datagrams on InfiniHost.
    pub const XRC: u64 = 1 << 3;
    /// Shared receive queues.
    pub const SRQ: u64 = 1 << 6;
    /// IP checksums on UD.
    pub const IPOIB_CSUM: u64 = 1 << 7;
    /// P_Key violations are counted.
    pub const BAD_PKEY_COUNTER: u64 = 1 << 8;
    /// Q_Key violations are counted.
    pub const BAD_QKEY_COUNTER: u64 = 1 << 9;
    /// The ports may differ in type.
    pub const DUAL_PROTOCOL: u64 = 1 << 12;
    /// LSO headers may pass 64 bytes.
    pub const BIG_LSO_HEADER: u64 = 1 << 15;
    /// Memory windows.
    pub const MEMORY_WINDOW: u64 = 1 << 16;
    /// Automatic path migration.
    pub const APM: u64 = 1 << 17;
    /// Atomics.
    pub const ATOMIC: u64 = 1 << 18;
    /// Raw multicast.
    pub const RAW_MULTICAST: u64 = 1 << 19;
    /// An address vector's port is checked.
    pub const UD_AV_PORT: u64 = 1 << 20;
    /// UD multicast.
    pub const UD_MULTICAST: u64 = 1 << 21;
    /// RoCE.
    pub const ROCE: u64 = 1 << 30;
    /// Unicast frames can be looped back.
    pub const UC_LOOPBACK: u64 = 1 << 32;
    /// A QP can keep the FCS of the frames that it receives.
    pub const KEEP_FCS: u64 = 1 << 34;
    /// RSS can hash UDP ports.
    pub const UDP_RSS: u64 = 1 << 40;
    /// B0 unicast steering.
    pub const UC_STEERING: u64 = 1 << 41;
    /// B0 multicast steering.
    pub const MC_STEERING: u64 = 1 << 42;
    /// Counter sets.
    pub const COUNTERS: u64 = 1 << 48;
    /// RSS spreads IP fragments.
    pub const RSS_IP_FRAGMENTS: u64 = 1 << 52;
    /// SENSE_PORT.
    pub const SENSE_PORT: u64 = 1 << 55;
    /// Port management change events.
    pub const PORT_MANAGEMENT_EVENT: u64 = 1 << 59;
    /// 64-byte EQEs.
    pub const EQE_64: u64 = 1 << 61;
    /// 64-byte CQEs.
    pub const CQE_64: u64 = 1 << 62;
}
