// SPDX-License-Identifier: GPL-2.0

//! Commands and their replies.
//!
//! The inline part of a message is a [`CommandHeader`] or a [`ReplyHeader`], then eight bytes of
//! arguments or results, which are zeros unless a layout here is named for them. The other layouts
//! are payloads, which follow the inline part.

use crate::{codes::codes, layout};

/// The length of INIT_HCA, whose payload is zeros.
pub const INIT_HCA_LENGTH: usize = 0x20;
/// The interface step that these layouts describe.
pub const ISSI: u16 = 1;
/// QUERY_PAGES's modifier: the pages that firmware needs before it can report its capabilities.
pub const BOOT_PAGES: u16 = 1;
/// QUERY_PAGES's modifier: the further pages that INIT_HCA needs.
pub const INIT_PAGES: u16 = 2;
/// MANAGE_PAGES's modifier: the host has no pages to give.
pub const CANNOT_GIVE_PAGES: u16 = 0;
/// MANAGE_PAGES's modifier: the command's payload is [`PageAddress`]es for firmware.
pub const GIVE_PAGES: u16 = 1;
/// MANAGE_PAGES's modifier: the reply's payload is [`PageAddress`]es that firmware is done with.
pub const TAKE_PAGES: u16 = 2;
/// [`Teardown::profile`]: the driver has destroyed its objects.
pub const GRACEFUL_TEARDOWN: u16 = 0;
/// [`Teardown::profile`]: the card stops at once.
pub const FORCE_TEARDOWN: u16 = 1;
/// [`Teardown::profile`]: the driver will disable the interface next.
pub const PREPARE_FAST_TEARDOWN: u16 = 2;
/// ACCESS_REG's modifier for a write.
pub const WRITE_REGISTER: u16 = 0;
/// ACCESS_REG's modifier for a read. The command's payload selects what is read.
pub const READ_REGISTER: u16 = 1;
/// [`PortSpeed::protocols`] for InfiniBand.
pub const PROTOCOL_INFINIBAND: u8 = 1 << 0;
/// [`PortSpeed::protocols`] for Ethernet.
pub const PROTOCOL_ETHERNET: u8 = 1 << 2;

codes! {
    /// A firmware command.
    pub struct Opcode(u16) {
        /// Reads a page of capabilities.
        QUERY_HCA_CAP = 0x100,
        /// Reports the board.
        QUERY_ADAPTER = 0x101,
        /// Opens the card.
        INIT_HCA = 0x102,
        /// Closes the card.
        TEARDOWN_HCA = 0x103,
        /// Starts the PCI function. It comes first.
        ENABLE_HCA = 0x104,
        /// Stops the PCI function. It comes last.
        DISABLE_HCA = 0x105,
        /// Reports how many pages firmware wants.
        QUERY_PAGES = 0x107,
        /// Gives firmware pages, or takes them back.
        MANAGE_PAGES = 0x108,
        /// Changes a page of capabilities.
        SET_HCA_CAP = 0x109,
        /// Reports the interface steps that firmware has.
        QUERY_ISSI = 0x10a,
        /// Chooses one.
        SET_ISSI = 0x10b,
        /// Makes a memory key.
        CREATE_MKEY = 0x200,
        /// Reads one.
        QUERY_MKEY = 0x201,
        /// Destroys one.
        DESTROY_MKEY = 0x202,
        /// Reports the keys that firmware has made.
        QUERY_SPECIAL_CONTEXTS = 0x203,
        /// Makes an event queue.
        CREATE_EQ = 0x301,
        /// Destroys one.
        DESTROY_EQ = 0x302,
        /// Reads one.
        QUERY_EQ = 0x303,
        /// Makes a completion queue.
        CREATE_CQ = 0x400,
        /// Destroys one.
        DESTROY_CQ = 0x401,
        /// Reads one.
        QUERY_CQ = 0x402,
        /// Moderates or resizes one.
        MODIFY_CQ = 0x403,
        /// Makes a QP, in Reset.
        CREATE_QP = 0x500,
        /// Destroys one, in any state.
        DESTROY_QP = 0x501,
        /// Takes one from Reset to Init.
        RST2INIT_QP = 0x502,
        /// From Init to RTR.
        INIT2RTR_QP = 0x503,
        /// From RTR to RTS.
        RTR2RTS_QP = 0x504,
        /// Changes one in RTS.
        RTS2RTS_QP = 0x505,
        /// Takes one from Send Queue Error to RTS.
        SQERR2RTS_QP = 0x506,
        /// From any state to Error. The manual calls it 2ERR_QP.
        TO_ERR_QP = 0x507,
        /// From any state to Reset. The manual calls it 2RST_QP.
        TO_RST_QP = 0x50a,
        /// Reads one.
        QUERY_QP = 0x50b,
        /// Takes one from Send Queue Drained to RTS.
        SQD2RTS_QP = 0x50c,
        /// Gives a MAD to the port's agents.
        MAD_IFC = 0x50d,
        /// Changes a QP in Init.
        INIT2INIT_QP = 0x50e,
        /// Makes an XRC SRQ.
        CREATE_XRC_SRQ = 0x705,
        /// Destroys one.
        DESTROY_XRC_SRQ = 0x706,
        /// Reads one.
        QUERY_XRC_SRQ = 0x707,
        /// Sets its limit.
        ARM_XRC_SRQ = 0x708,
        /// Reports whether the function's port is up.
        QUERY_VPORT_STATE = 0x750,
        /// Reports its GUIDs and address.
        QUERY_NIC_VPORT_CONTEXT = 0x754,
        /// Reports the state of its InfiniBand port.
        QUERY_HCA_VPORT_CONTEXT = 0x762,
        /// Changes that port's capability mask.
        MODIFY_HCA_VPORT_CONTEXT = 0x763,
        /// Reports an entry of its GID table.
        QUERY_HCA_VPORT_GID = 0x764,
        /// Reports an entry of its P_Key table.
        QUERY_HCA_VPORT_PKEY = 0x765,
        /// Reports its traffic.
        QUERY_VPORT_COUNTER = 0x770,
        /// Takes a set of queue counters.
        ALLOC_Q_COUNTER = 0x771,
        /// Gives one back.
        DEALLOC_Q_COUNTER = 0x772,
        /// Reads one.
        QUERY_Q_COUNTER = 0x773,
        /// Takes a protection domain.
        ALLOC_PD = 0x800,
        /// Gives one back.
        DEALLOC_PD = 0x801,
        /// Takes a doorbell page.
        ALLOC_UAR = 0x802,
        /// Gives one back.
        DEALLOC_UAR = 0x803,
        /// Reads or writes a [`Register`].
        ACCESS_REG = 0x805,
        /// Adds a QP to a multicast group.
        ATTACH_TO_MCG = 0x806,
        /// Removes it.
        DETACH_FROM_MCG = 0x807,
        /// Does nothing.
        NOP = 0x80d,
        /// Takes an XRC domain.
        ALLOC_XRCD = 0x80e,
        /// Gives one back.
        DEALLOC_XRCD = 0x80f,
        /// Takes a transport domain.
        ALLOC_TRANSPORT_DOMAIN = 0x816,
        /// Gives one back.
        DEALLOC_TRANSPORT_DOMAIN = 0x817,
        /// Makes an Ethernet send queue.
        CREATE_SQ = 0x904,
        /// Changes its state.
        MODIFY_SQ = 0x905,
        /// Destroys one.
        DESTROY_SQ = 0x906,
        /// Reads one.
        QUERY_SQ = 0x907,
        /// Makes an Ethernet receive queue.
        CREATE_RQ = 0x908,
        /// Makes an RMP, which is a plain SRQ.
        CREATE_RMP = 0x90c,
        /// Sets its limit.
        MODIFY_RMP = 0x90d,
        /// Destroys one.
        DESTROY_RMP = 0x90e,
        /// Reads one.
        QUERY_RMP = 0x90f,
        /// Makes a TIS, through which SQs send.
        CREATE_TIS = 0x912,
        /// Sets its priority.
        MODIFY_TIS = 0x913,
        /// Destroys one.
        DESTROY_TIS = 0x914,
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
        /// Firmware cannot do it yet.
        NOT_READY = 0x07,
        /// A limit would be passed.
        EXCEED_LIM = 0x08,
        /// The object has the wrong state or owner.
        BAD_RES_STATE = 0x09,
        /// The index is outside its table.
        BAD_INDEX = 0x0a,
        /// Firmware has too few pages.
        NO_RESOURCES = 0x0f,
        /// The QP is in another state.
        BAD_QP_STATE = 0x10,
        /// The MAD was dropped.
        BAD_PKT = 0x30,
        /// The CQ holds more entries than the new size.
        BAD_SIZE = 0x40,
        /// The command is too short.
        BAD_INPUT_LEN = 0x50,
        /// The reply has too little room.
        BAD_OUTPUT_LEN = 0x51,
    }
}

codes! {
    /// What ACCESS_REG reaches.
    pub struct Register(u16) {
        /// [`PortCapabilities`](super::PortCapabilities).
        PCAP = 0x5001,
        /// [`PortMtu`](super::PortMtu).
        PMTU = 0x5003,
        /// [`PortSpeed`].
        PTYS = 0x5004,
        /// [`PortStatus`](super::PortStatus).
        PAOS = 0x5006,
        /// A port's counters.
        PPCNT = 0x5008,
        /// [`PortLanes`](super::PortLanes).
        PVLC = 0x500f,
        /// [`NodeDescription`].
        NODE_DESCRIPTION = 0x6001,
        /// [`HostEndianness`].
        HOST_ENDIANNESS = 0x7004,
    }
}

layout! {
    /// The start of every command.
    pub struct CommandHeader[8] {
        /// The command.
        opcode: Opcode = 0x00[31:16],
        /// Its variant.
        modifier: u16 = 0x04[15:0],
    }

    /// The start of every reply.
    pub struct ReplyHeader[8] {
        /// How the command ended.
        status: Status = 0x00[31:24],
        /// Tells the vendor why it failed.
        syndrome: u32 = 0x04[31:0],
    }

    /// The reply of a command that makes an object, and any command that only names one.
    ///
    /// It serves UARs, PDs, XRC and transport domains, EQs, CQs, QPs, SRQs, SQs and TISes, and the
    /// index of a memory key.
    pub struct ObjectNumber[8] {
        /// The object.
        number: u32 = 0x00[23:0],
    }

    /// TEARDOWN_HCA.
    pub struct Teardown[8] {
        /// How.
        profile: u16 = 0x00[15:0],
    }

    /// SET_ISSI, and QUERY_ISSI's reply.
    pub struct Issi[8] {
        /// The interface step in use.
        current: u16 = 0x00[15:0],
    }

    /// The payload of QUERY_ISSI's reply.
    pub struct SupportedIssi[0x60] {
        /// Bit n is set if firmware has step n.
        steps: u32 = 0x5c[31:0],
    }

    /// MANAGE_PAGES, and QUERY_PAGES's reply.
    pub struct Pages[8] {
        /// The PCI function; 0 for the one that asks.
        function: u16 = 0x00[15:0],
        /// How many. In a reply it is signed, and below zero if firmware has pages to spare.
        count: u32 = 0x04[31:0],
    }

    /// MANAGE_PAGES's reply.
    pub struct PagesReturned[8] {
        /// How many came back, which may be fewer than were asked for.
        count: u32 = 0x00[31:0],
    }

    /// One page in a list: of firmware's pages, or of a queue's, after the queue's context.
    pub struct PageAddress[8] {
        /// Its bus address in 4 KiB pages.
        page: u64 = 0x00[63:12],
    }

    /// The payload of QUERY_ADAPTER's reply.
    pub struct Adapter[0x100] {
        /// The vendor's IEEE number.
        vendor_id: u32 = 0x18[23:0],
        /// The board's id, padded with NULs.
        board_id: [u8; 16] = 0xf0,
    }

    /// The payload of QUERY_NIC_VPORT_CONTEXT's reply.
    pub struct NicVportContext[0x100] {
        /// The headers that a send must have inline: 0 for none, 1 for Ethernet's.
        min_inline_mode: u8 = 0x00[26:24],
        /// The largest frame.
        mtu: u16 = 0x24[15:0],
        /// The system image's GUID.
        system_image_guid: u64 = 0x28[63:0],
        /// The port's GUID.
        port_guid: u64 = 0x30[63:0],
        /// The node's GUID.
        node_guid: u64 = 0x38[63:0],
        /// The permanent MAC address.
        mac: u64 = 0xf4[47:0],
    }

    /// QUERY_VPORT_STATE's reply.
    pub struct VportState[8] {
        /// 0 for down, 1 for up, 2 to follow the link.
        admin_state: u8 = 0x04[7:4],
        /// 0 for down, 1 for up.
        state: u8 = 0x04[3:0],
    }

    /// ACCESS_REG. The register is the payload of both the command and the reply.
    pub struct AccessRegister[8] {
        /// Which one.
        register: Register = 0x00[15:0],
        /// Depends on the register.
        argument: u32 = 0x04[31:0],
    }

    /// A port's link modes, each a bit of [`link_mode`].
    pub struct PortSpeed[0x40] {
        /// The port, from 1.
        port: u8 = 0x00[23:16],
        /// The link layers asked about.
        protocols: u8 = 0x00[2:0],
        /// The modes that it has.
        supported: u32 = 0x0c[31:0],
        /// The InfiniBand widths that it has: 1 for 1x, 2 for 2x, 4 for 4x, 8 for 8x, 16 for 12x.
        ib_widths_supported: u16 = 0x10[31:16],
        /// The InfiniBand speeds that it has, as verbs code them: 1 for SDR up to 32 for EDR.
        ib_speeds_supported: u16 = 0x10[15:0],
        /// The Ethernet modes that it may use.
        enabled: u32 = 0x18[31:0],
        /// The InfiniBand widths that it may use.
        ib_widths_enabled: u16 = 0x1c[31:16],
        /// The InfiniBand speeds that it may use.
        ib_speeds_enabled: u16 = 0x1c[15:0],
        /// The Ethernet mode in use, or 0.
        active: u32 = 0x24[31:0],
        /// The InfiniBand width in use.
        ib_width: u16 = 0x28[31:16],
        /// The InfiniBand speed in use.
        ib_speed: u16 = 0x28[15:0],
    }

    /// The node's description.
    pub struct NodeDescription[0x40] {
        /// Padded with NULs.
        text: [u8; 64] = 0x00,
    }

    /// The host's byte order.
    pub struct HostEndianness[0x10] {
        /// The host is big-endian.
        big: bool = 0x00[31],
    }
}

/// The Ethernet link modes of [`PortSpeed`], gathered by rate.
pub mod link_mode {
    /// 1 Gb/s or less.
    pub const GBPS_1: u32 = (1 << 0) | (1 << 1) | (1 << 24) | (1 << 25);
    /// 10 Gb/s.
    pub const GBPS_10: u32 = (0b111 << 2) | (0b111 << 12) | (1 << 26);
    /// 25 Gb/s.
    pub const GBPS_25: u32 = 0b111 << 27;
    /// 40 Gb/s.
    pub const GBPS_40: u32 = (0b11 << 6) | (0b11 << 15);
    /// 50 Gb/s.
    pub const GBPS_50: u32 = (1 << 18) | (0b11 << 30);
    /// 56 Gb/s.
    pub const GBPS_56: u32 = 1 << 8;
    /// 100 Gb/s.
    pub const GBPS_100: u32 = 0b1111 << 20;
}
