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
/// ACCESS_REG's modifier for a write.
pub const WRITE_REGISTER: u16 = 0;
/// ACCESS_REG's modifier for a read. The command's payload selects what is read.
pub const READ_REGISTER: u16 = 1;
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
        /// Destroys one.
        DESTROY_MKEY = 0x202,
        /// Makes an event queue.
        CREATE_EQ = 0x301,
        /// Destroys one.
        DESTROY_EQ = 0x302,
        /// Reports whether the function's port is up.
        QUERY_VPORT_STATE = 0x750,
        /// Reports its GUIDs and address.
        QUERY_NIC_VPORT_CONTEXT = 0x754,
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
        /// Does nothing.
        NOP = 0x80d,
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
        /// [`PortSpeed`].
        PTYS = 0x5004,
        /// A port's counters.
        PPCNT = 0x5008,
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

    /// One page in a list.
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
        /// Those that it may use.
        enabled: u32 = 0x18[31:0],
        /// The one in use, or 0.
        active: u32 = 0x24[31:0],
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
